"""Makes docs/report.png from a real failure: an export of MODEL with one weight changed, held against MODEL."""

import argparse
import io
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
from headless_chromium import open_tab
from PIL import Image

IMAGE = Path(__file__).parents[1] / "docs" / "report.png"
CHANGED_WEIGHT = "layer.3.ffn.lin1.weight"
FAIL = 1


def copy_with_a_wrong_weight(export: Path, folder: Path) -> None:
    model = onnx.load(export / "model.onnx")
    weight = next(each for each in model.graph.initializer if CHANGED_WEIGHT in each.name)
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 1.01, weight.name))
    folder.mkdir()
    onnx.save(model, folder / "model.onnx")


def photograph(page: Path) -> None:
    with open_tab() as tab:
        tab.show(page)
        image = Image.open(io.BytesIO(tab.screenshot(down_to="#cases", scale=1.5)))
    image.convert("RGB").quantize(256, Image.Quantize.MEDIANCUT).save(IMAGE, optimize=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="The Hub name of a DistilBERT.")
    parser.add_argument("export", type=Path, help="A folder with its export.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        copy_with_a_wrong_weight(arguments.export, Path(scratch, "onnx"))
        # Paths are relative, so that none of this machine's shows.
        command = [sys.executable, "-m", "onnxproof", "verify", arguments.model, "onnx", "--report", "report.html"]
        if subprocess.run(command, cwd=scratch, check=False).returncode != FAIL:
            sys.exit("The verdict on the changed graph was not `fail`.")
        photograph(Path(scratch, "report.html"))


if __name__ == "__main__":
    main()
