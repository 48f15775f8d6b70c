"""`--help` as plain text in sections, which cuts no flag's name off in a narrow terminal, and ends with examples."""

from typing import Any

from typer.core import TyperArgument, TyperCommand

EXAMPLES = {
    "export": (
        "distilbert/distilgpt2 out",
        "./my-model out --quantize int8 --inputs reviews.csv",
        "net.py:build out --inputs sample.npz",
    ),
    "verify": ("./my-model out --report report.html", "model.onnx optimised.onnx"),
    "compress": ("out small --quantize int8 --original ./my-model",),
    "detect": ("./my-model",),
    "compare": ("actual.npz desired.npz --atol 1e-4",),
    "replay": ("cases out --runtime openvino",),
    "batch": ("models.txt out --jobs 2",),
}


class SectionedCommand(TyperCommand):
    """The types of its arguments are private to typer."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if isinstance(parameter, TyperArgument) else "Options"
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or usual, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records, col_max=26)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples"):
            for example in EXAMPLES[str(self.name)]:
                formatter.write(f"  onnxproof {self.name} {example}\n")
