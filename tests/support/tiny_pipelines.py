"""The smallest networks that the classes of a diffusion pipeline allow."""

WIDTH = 8


def clip(projected=False):
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "projection_dim": WIDTH, "max_position_embeddings": 20}
    ids = {"vocab_size": 54, "bos_token_id": 52, "eos_token_id": 53, "pad_token_id": 53}
    config = transformers.CLIPTextConfig(num_hidden_layers=1, num_attention_heads=2, **sizes, **ids)
    return (transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel)(config)


def tokenizer():
    from string import ascii_lowercase

    from transformers import CLIPTokenizer

    words = [*ascii_lowercase, *(f"{each}</w>" for each in ascii_lowercase), "<|startoftext|>", "<|endoftext|>"]
    return CLIPTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[], model_max_length=20)


def autoencoder():
    from diffusers import AutoencoderKL

    return AutoencoderKL(block_out_channels=(WIDTH,), norm_num_groups=2, mid_block_add_attention=False)


def unet(**settings):
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(
        sample_size=8,
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=2,
        **settings,
    )


def build_stable_diffusion():
    import torch
    from diffusers import DDIMScheduler, StableDiffusionPipeline

    torch.manual_seed(0)
    blocks = {"down_block_types": ("DownBlock2D",) * 2, "up_block_types": ("UpBlock2D",) * 2}
    denoiser = unet(block_out_channels=(WIDTH, WIDTH), cross_attention_dim=WIDTH, **blocks)
    scheduler = DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = (autoencoder(), clip(), tokenizer(), denoiser, scheduler)
    return StableDiffusionPipeline(*parts, safety_checker=None, feature_extractor=None, requires_safety_checker=False)
