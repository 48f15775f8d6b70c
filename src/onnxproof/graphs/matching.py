"""Says which tensor each of a graph's inputs, or outputs, is: by the user's map, by its name, or by an alias."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from onnxproof.core.errors import OnnxproofError
from onnxproof.graphs.aliases import cache_name, is_known, same_tensor, usual_name
from onnxproof.graphs.graph_file import GraphFile
from onnxproof.graphs.routes import Port


@dataclass(frozen=True)
class Wanted:
    """The names that one side of a graph can have. `synonyms` hold only for this graph's part in its set."""

    names: Sequence[str]
    cache_prefix: str
    synonyms: Mapping[str, str] = field(default_factory=dict)

    def exactly(self, name: str) -> str | None:
        # A cache may hold more than keys and values, under names that we cannot know.
        is_cache = name.startswith(self.cache_prefix + ".") and cache_name(name, self.cache_prefix) in (name, None)
        return name if is_cache or name in self.names else None

    def by_alias(self, name: str) -> str | None:
        usual = self.synonyms.get(usual_name(name), name)
        return same_tensor(usual, self.names) or cache_name(name, self.cache_prefix)


@dataclass
class Matching:
    """`meanings` and `reasons` are keyed by the graph's own names. An exact name needs no reason."""

    ports: Sequence[Port]
    meanings: dict[str, str] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)

    @property
    def bound(self) -> dict[str, Port]:
        return {self.meanings[port.name]: port for port in self.ports if port.name in self.meanings}

    @property
    def unbound(self) -> list[Port]:
        return [port for port in self.ports if port.name not in self.meanings]

    @property
    def unknown(self) -> list[Port]:
        return [port for port in self.unbound if not is_known(port.name)]

    def missing(self, wanted: Sequence[str]) -> list[str]:
        return [name for name in wanted if name not in self.meanings.values()]

    def add(self, port: Port, meaning: str | None, reason: str) -> None:
        if meaning and meaning not in self.meanings.values():
            self.meanings[port.name] = meaning
            if meaning != port.name:
                self.reasons[port.name] = reason


def match_ports(graph: GraphFile, ports: Sequence[Port], wanted: Wanted, name_map: Mapping[str, str]) -> Matching:
    matching = Matching(ports)
    for port in (port for port in ports if port.name in name_map):
        target = name_map[port.name]
        meaning = wanted.exactly(target) or wanted.by_alias(target)
        if rival := matching.bound.get(meaning or ""):
            raise OnnxproofError(f"--map binds both {rival.name} and {port.name} to {target}. Give one of them.")
        matching.add(port, meaning, "as --map says")
    for port in matching.unbound:
        if port.name not in wanted.synonyms:
            matching.add(port, wanted.exactly(port.name), "by its name")
    for port in matching.unbound if not graph.is_ours else ():
        matching.add(port, wanted.by_alias(port.name), "as a known alias")
    return matching
