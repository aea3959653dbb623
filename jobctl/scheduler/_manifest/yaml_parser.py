"""Parsing YAML as Kubernetes does, within size limits. This needs the ``yaml`` extra."""

import json
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import yaml

from .fields import MAX_DEPTH, MAX_VALUES, TOO_DEEP, TOO_MANY, RepeatedKey

if TYPE_CHECKING or not yaml.__with_libyaml__:
    from yaml import SafeLoader
else:
    from yaml import CSafeLoader as SafeLoader

_CHARACTERS_PER_VALUE = 64  # Long text counts for more, since aliases can multiply it.
_TEXT_TAGS = ("tag:yaml.org,2002:timestamp", "tag:yaml.org,2002:value")
_HINTS = {
    "{{": "If this is a Helm template, render it first with `helm template`.",
    "\n\t": "The file has a line indented with a tab, and YAML needs spaces.",
    "```": "The file has a Markdown fence, which is not part of the YAML.",
    "\xa0": "The file has a no-break space, as text copied from a web page often does.",
}


def parse_yaml(data: bytes) -> list[Any]:
    try:
        _check_shape(data)
        return list(yaml.load_all(data, _Loader))
    except yaml.MarkedYAMLError as error:
        problem = ", ".join(filter(None, (error.context, error.problem)))
        # PyYAML quotes tags and anchors, and an unquoted password can look like either.
        problem = re.sub(r""" (['"])(?!<[a-z ]+>\1)\S{2,}\1""", "", problem)
        if mark := error.problem_mark:
            problem = f"line {mark.line + 1}, column {mark.column + 1}: {problem}"
    except yaml.reader.ReaderError as error:
        problem = f"byte {error.position}: {error.reason}"
    text = data.decode(json.detect_encoding(data), "replace")
    hints = [hint for sign, hint in _HINTS.items() if sign in text]
    raise ValueError(" ".join([f"{problem}." if hints else problem, *hints]))


class _Loader(SafeLoader):
    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._seen: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Only once for each mapping: after a merge, its keys rightly repeat the merged ones.
        if node not in self._seen:
            self._seen.add(node)
            _mark_repeated_keys(node)
        super().flatten_mapping(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if isinstance(node, _Repeats):
            if node not in self.constructed_objects:
                values = [self.construct_object(value, deep=True) for value in node.value]
                self.constructed_objects[node] = RepeatedKey(node.message, values)
            return self.constructed_objects[node]
        # To Kubernetes a date, "=" and 12:30 are text. YAML 1.1 has a type for each.
        if isinstance(node, yaml.ScalarNode) and (node.tag in _TEXT_TAGS or ":" in node.value):
            return node.value
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError):
            raise _problem(f"not a valid {node.tag.rpartition(':')[2]}", node) from None


class _Repeats(yaml.Node):
    """All the values of a repeated key."""

    def __init__(self, key: yaml.Node) -> None:
        super().__init__("", [], key.start_mark, key.end_mark)
        place = f"line {key.start_mark.line + 1}, column {key.start_mark.column + 1}"
        self.message = f"{place}: duplicate key {key.value!r}"


def _mark_repeated_keys(mapping: yaml.MappingNode) -> None:
    """PyYAML keeps the last of two equal keys, which could silently drop a limit."""
    earlier: dict[str, yaml.Node] = {}
    for position, (key, value) in enumerate(mapping.value):
        if not isinstance(key, yaml.ScalarNode) or key.value == "<<":
            continue
        if key.value not in earlier:
            earlier[key.value] = value
            continue
        if not isinstance(earlier[key.value], _Repeats):
            first, earlier[key.value] = earlier[key.value], _Repeats(key)
            earlier[key.value].value.append(first)
        earlier[key.value].value.append(value)
        mapping.value[position] = key, earlier[key.value]


@dataclass
class _Node:
    anchor: str | None
    values_before: int
    height: int = 0


def _check_shape(data: bytes) -> None:
    """Refuse what would be too deep or too large, before any of it is built."""
    values = 0
    anchors: dict[str | None, tuple[int, int]] = {}  # The size and height of what each stands for.
    stack = [_Node(None, 0)]
    for event in yaml.parse(data, SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Node(event.anchor, values, height=1))
            values += 1
            if len(stack) - 1 > MAX_DEPTH:
                raise _problem(TOO_DEEP, event)
            continue

        if isinstance(event, yaml.CollectionEndEvent):
            node = stack.pop()
            height = node.height
            anchors[node.anchor] = values - node.values_before, height
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors or any(event.anchor == n.anchor for n in stack):
                raise _problem("an alias (*) does not name an earlier, complete value", event)
            size, height = anchors[event.anchor]
            values += size
        elif isinstance(event, yaml.ScalarEvent):
            size, height = anchors[event.anchor] = 1 + len(event.value) // _CHARACTERS_PER_VALUE, 0
            values += size
        else:
            continue

        if values > MAX_VALUES:
            raise _problem(f"{TOO_MANY}, with aliases expanded", event)
        if len(stack) - 1 + height > MAX_DEPTH:
            raise _problem(TOO_DEEP, event)
        stack[-1].height = max(stack[-1].height, height + 1)


def _problem(problem: str, where: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=where.start_mark)
