"""`report`: the qtype, size and backend of each layer, and which modules run compiled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from hf_lowbit.kernels.dispatch import get_backend

from .conversion.diffusers_models import PipelineModule, is_diffusers_instance
from .layers.tied_weights import find_weight_owners
from .runtime.execution_status import ModuleExecution, list_executions


@dataclass(frozen=True)
class LayerReport:
    name: str  # of the module; of the parameter, unless that is called `weight`
    shape: tuple[int, ...]  # of the float weight
    bytes: int
    qtype: str | None = None  # None if it stayed float
    bits: float | None = None  # per weight, with scales and padding
    backend: str | None = None
    note: str = ""  # the quantization method, or why it stayed float
    tied: tuple[str, ...] = ()  # the other layers that share the weight


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table, and iterates over its rows."""

    layers: tuple[LayerReport, ...]
    total_bytes: int  # of all parameters and buffers
    # The outermost compiled modules, and the eager ones around them. None for a checkpoint that is not loaded.
    execution: tuple[ModuleExecution, ...] | None = None

    @property
    def is_compiled(self) -> bool:
        """Whether each quantized layer that has been called last ran inside a compiled graph."""
        return bool(self.execution) and not any(module.has_eager_layers for module in self.execution or ())

    @property
    def bits_per_weight(self) -> float:
        """The mean over the quantized weights."""
        packed = [(8 * row.bytes, row.bits) for row in self.layers if row.bits]
        return sum(size for size, _ in packed) / sum(size / bits for size, bits in packed) if packed else 0.0

    def __iter__(self) -> Iterator[LayerReport]:
        return iter(self.layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __getitem__(self, name: str) -> LayerReport:
        return {alias: row for row in self.layers for alias in (row.name, *row.tied)}[name]

    def __repr__(self) -> str:
        heading = ("layer", "shape", "qtype", "bits", "bytes", "backend", "note")
        columns = [column for column in zip(heading, *map(_format_cells, self.layers), strict=True) if any(column[1:])]
        total = f"{self.total_bytes / 2**20:,.1f} MiB in all, {self.bits_per_weight:.2f} bits per quantized weight"
        return f"{format_table(list(zip(*columns, strict=True)))}\n{total}{self._format_execution()}"

    def _format_execution(self) -> str:
        if self.execution is None:
            return ""
        names_by_reason: dict[str | None, list[str]] = {}
        for module in self.execution:
            names_by_reason.setdefault(module.fallback_reason, []).append(module.name or "the model")
        lines = [
            f"{'Compiled' if reason is None else 'Eager'}: {names[0]}"
            + (f" and {len(names) - 1} more" if len(names) > 1 else "")
            + ("" if reason is None else f", because {reason}")
            for reason, names in names_by_reason.items()
        ]
        return "".join(f"\n{escape_unprintable(line)}" for line in lines or ["No module is compiled"])


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` as left-aligned columns."""
    cells = [list(map(escape_unprintable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def escape_unprintable(text: str) -> str:
    """Escape control characters. Names and notes may come from an untrusted checkpoint, and go to a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _format_cells(row: LayerReport) -> tuple[str, ...]:
    tie_note = f"tied to {', '.join(row.tied)}" if row.tied else ""
    bits = f"{row.bits:.2f}" if row.bits else ""
    note = "; ".join(filter(None, (row.note, tie_note)))
    return (
        row.name,
        "x".join(map(str, row.shape)),
        row.qtype or "float",
        bits,
        f"{row.bytes:,}",
        row.backend or "",
        note,
    )


def _get_layer_name(parameter_name: str) -> str:
    return parameter_name.removesuffix(".weight")


def count_bytes(module: Any, return_buffers: bool = True) -> int:
    """Return the bytes of the parameters and buffers of `module`, with each quantized weight at its packed size."""
    tensors = (*module.parameters(), *(module.buffers() if return_buffers else ()))
    return sum(tensor.nbytes for tensor in tensors)


def report(model: Any) -> Report:
    """Return the qtype, size and backend of each weight matrix of `model`, or the reason why it stayed float."""
    model = PipelineModule(model) if is_diffusers_instance(model, "DiffusionPipeline") else model
    packed = {next(iter(owners)): owners for owners in find_weight_owners(model)}
    rows = []
    for name, parameter in model.named_parameters():
        if owners := packed.get(name):
            layer, local_name = owners[name]
            layout = layer.layouts[local_name]
            qtype, note = layer.labels.get(local_name, (f"{layout.encoding.bits}-bit", ""))
            shape = ((layout.experts,) if layout.experts else ()) + (layout.rows, layout.columns)
            bits = 8 * layout.nbytes / ((layout.experts or 1) * layout.rows * layout.columns)
            backend_name = "offloaded" if layer.get_offload_map() is not None else get_backend(parameter.device).NAME
            tied = tuple(map(_get_layer_name, owners))[1:]
            rows.append(
                LayerReport(
                    name=_get_layer_name(name),
                    shape=shape,
                    bytes=layout.nbytes,
                    qtype=qtype,
                    bits=bits,
                    backend=backend_name,
                    note=note,
                    tied=tied,
                )
            )
        elif parameter.ndim > 1:
            reason = vars(model.get_submodule(name.rpartition(".")[0])).get(
                "lowbit_float_reason", "it was not quantized"
            )
            rows.append(
                LayerReport(
                    name=_get_layer_name(name), shape=tuple(parameter.shape), bytes=parameter.nbytes, note=reason
                )
            )
    return Report(layers=tuple(rows), total_bytes=count_bytes(model), execution=list_executions(model))
