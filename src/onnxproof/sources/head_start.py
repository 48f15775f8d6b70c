"""What nearly every export imports. A child does so while its parent is still detecting and downloading."""

import torch  # noqa: F401
import transformers.modeling_utils  # noqa: F401
