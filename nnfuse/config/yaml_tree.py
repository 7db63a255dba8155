"""The config tree: nodes with source locations, built from YAML or a Python mapping within the size limits.

Also provides error collection by location, and resolution of paths relative to their source.
"""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from charset_normalizer import from_bytes

from nnfuse import limits
from nnfuse.data import load_catalog
from nnfuse.data.discovery import list_shards
from nnfuse.exceptions import InputError, format_close_match
from nnfuse.parameters import resolve_name

_MAX_DISPLAYED_ERRORS = 50
_MAX_TUPLE_LENGTH = 1000
"""In characters. It keeps the rejoining of an unclosed tuple literal linear in the document size."""
_DEPTH_LIMIT_MESSAGE = f"The config is nested deeper than the limit of {limits.MAX_CONFIG_DEPTH} levels."


@dataclass(frozen=True)
class ConfigOrigin:
    """The source of config values: a file, a command-line option or a Python mapping.

    Attributes
    ----------
    name : str
        The source's name in error messages.
    directory : Path
        The base of its relative paths.
    """

    name: str
    directory: Path


@dataclass(frozen=True)
class ConfigNode:
    """A config value with its source location.

    Attributes
    ----------
    value : Any
        A dict of nodes, a list of nodes, or a scalar.
    origin : ConfigOrigin
        The source of the value.
    line : int
        The one-based line number; 0 if there is none.
    is_unquoted : bool
        Whether it is a plain YAML scalar. The receiving parameter determines its type, so `no` can be a name.
    has_unquoted_key : bool
        Whether its key in the parent mapping is plain YAML or a non-string Python value, such as 0 in {0: 1}.
    is_tuple : bool
        Whether a list value was a Python tuple.
    """

    value: Any
    origin: ConfigOrigin
    line: int = 0
    is_unquoted: bool = False
    has_unquoted_key: bool = False
    is_tuple: bool = False

    @property
    def location(self) -> str:
        """The source name and line number, for error messages."""
        return f"{self.origin.name}, line {self.line}" if self.line else self.origin.name

    def as_list(self) -> list["ConfigNode"]:
        """Return the child nodes of a list, or a list of only this node."""
        return self.value if isinstance(self.value, list) else [self]

    def as_yaml(self) -> str:
        """Format the value as single-line YAML, for messages."""
        if isinstance(self.value, dict):
            return f"{{{', '.join(f'{key}: {child.as_yaml()}' for key, child in self.value.items())}}}"
        if isinstance(self.value, list):
            return f"[{', '.join(item.as_yaml() for item in self.value)}]"
        return str(self.value)

    def as_text(self, key_name: str) -> str:
        """Return a scalar value as text.

        Parameters
        ----------
        key_name : str
            The key to name in an error.

        Returns
        -------
        str
            The value as written.

        Raises
        ------
        InputError
            If the value is empty, a list or a mapping.
        """
        if isinstance(self.value, list | dict):
            raise InputError(f"{key_name} takes a single value, not a list or mapping.")
        if self.value is None or self.value == "":
            raise InputError(f"{key_name} has no value.")
        return str(self.value)


class ErrorCollector:
    """A collector of config errors, so that one exception can report all of them."""

    def __init__(self) -> None:
        self._errors: dict[tuple[int, str], None] = {}
        self.error_count = 0
        """The number of `add_error` calls, including duplicate errors."""

    def add_error(self, node: ConfigNode, message: str) -> None:
        """Record `message` at the location of `node`. Duplicates are reported once."""
        self._errors[node.line, f"{node.location}: {message}"] = None
        self.error_count += 1

    @contextmanager
    def capture_errors(self, node: ConfigNode) -> Iterator[None]:
        """Suppress an InputError that ends the `with` block, and record it at the location of `node`."""
        try:
            yield
        except InputError as error:
            self.add_error(node, str(error))

    def read_mapping(
        self, node: ConfigNode, valid_keys: Collection[str], kind: str, aliases: Mapping[str, str] | None = None
    ) -> dict[str, ConfigNode]:
        """Resolve the keys of a mapping. Unknown and duplicate keys are recorded as errors and omitted.

        Parameters
        ----------
        node : ConfigNode
            A node whose value is a dict.
        valid_keys : Collection[str]
            The canonical keys.
        kind : str
            What to call a key in an error, such as "cv key".
        aliases : Mapping[str, str] or None
            The canonical key for each alternative name.

        Returns
        -------
        dict[str, ConfigNode]
            The child nodes, by canonical key.
        """
        fields: dict[str, ConfigNode] = {}
        for key, child in node.value.items():
            with self.capture_errors(child):
                name = key if key in valid_keys else resolve_name(key, list(valid_keys), kind, aliases)
                if fields.setdefault(name, child) is not child:
                    raise InputError(_describe_duplicate_key(name, fields[name]))
        return fields

    def raise_if_errors(self) -> None:
        """Raise one InputError that lists the recorded errors in line order, if there are any."""
        messages = [message for _, message in sorted(self._errors, key=lambda error: error[0])]
        if len(messages) == 1:
            raise InputError(messages[0])
        if messages:
            omitted_lines = (
                [f"... and {len(messages) - _MAX_DISPLAYED_ERRORS:,} more."]
                if len(messages) > _MAX_DISPLAYED_ERRORS
                else []
            )
            raise InputError(
                "\n  ".join([f"{len(messages):,} errors:", *messages[:_MAX_DISPLAYED_ERRORS], *omitted_lines])
            )


def _describe_duplicate_key(key: str, first: ConfigNode) -> str:
    """Return the error message for a key whose first occurrence is `first`."""
    return f"'{key}' is set twice{f' (also on line {first.line})' if first.line else ''}. Keep one."


def read_document(path: Path, errors: ErrorCollector) -> ConfigNode:
    """Read a YAML config file in UTF-8, UTF-16 or Windows-1252.

    Parameters
    ----------
    path : Path
        The file.
    errors : ErrorCollector
        Receives recoverable errors, such as duplicate keys.

    Returns
    -------
    ConfigNode
        The root node.

    Raises
    ------
    InputError
        If the file is unreadable, too large or not valid YAML.
    """
    try:
        with path.open("rb") as stream:
            content = stream.read(limits.MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}. `nnfuse init DATA` writes one.") from None
    if len(content) > limits.MAX_CONFIG_BYTES:
        raise InputError(f"{path} is larger than the limit of {limits.MAX_CONFIG_BYTES:,} bytes for a config.")
    text = from_bytes(content, cp_isolation=["utf_8", "utf_16", "cp1252"], threshold=1.0).best()
    if text is None:
        raise InputError(f"{path} is not a config: it is not text.")
    return parse_document(str(text), ConfigOrigin(str(path), path.absolute().parent), errors)


def parse_document(text: str, origin: ConfigOrigin, errors: ErrorCollector, *, track_lines: bool = True) -> ConfigNode:
    """Parse YAML text into a config tree.

    Scalars remain strings, because PyYAML would resolve 1:30 to 90, 010 to 8 and 1e-3 to a string.

    Parameters
    ----------
    text : str
        One YAML document.
    origin : ConfigOrigin
        Its source.
    errors : ErrorCollector
        Receives recoverable errors, such as duplicate keys.
    track_lines : bool
        Whether to record line numbers, which a command-line value does not have.

    Returns
    -------
    ConfigNode
        The root node; its value is "" for an empty document.

    Raises
    ------
    InputError
        If the text is not valid YAML, or exceeds a size limit.
    """
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # as pasted from a web page
    try:
        root = _YamlTreeBuilder(yaml.parse(text, Loader=yaml.BaseLoader), origin, errors, track_lines).build_document()
    except yaml.MarkedYAMLError as error:
        raise InputError(_describe_syntax_error(error, text, origin, track_lines)) from None
    except yaml.YAMLError:
        raise InputError(f"{origin.name} is not YAML text: it contains control characters.") from None
    _check_expanded_size(root)
    return root


def convert_mapping(config: Mapping[str, Any]) -> ConfigNode:
    """Convert a Python mapping to a config tree.

    Parameters
    ----------
    config : Mapping[str, Any]
        Nested mappings, sequences, ranges, NumPy values, paths and scalars.

    Returns
    -------
    ConfigNode
        The root node. Its paths are relative to the working directory.

    Raises
    ------
    InputError
        If a value has another type, or the tree exceeds a size limit.
    """
    origin = ConfigOrigin("config", Path.cwd())
    count = 0

    def convert_value(value: Any, depth: int) -> ConfigNode:
        """Convert one value at nesting level `depth`, and count it towards the size limit."""
        nonlocal count
        count += 1
        if depth > limits.MAX_CONFIG_DEPTH:
            raise InputError(_DEPTH_LIMIT_MESSAGE)
        if count > limits.MAX_CONFIG_VALUES:
            raise InputError(f"The config exceeds the limit of {limits.MAX_CONFIG_VALUES:,} values.")
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if isinstance(value, Mapping):
            children = {
                str(key): replace(convert_value(child, depth + 1), has_unquoted_key=not isinstance(key, str))
                for key, child in value.items()
            }
            return ConfigNode(children, origin)
        if isinstance(value, list | tuple | range):
            return ConfigNode(
                [convert_value(child, depth + 1) for child in value], origin, is_tuple=isinstance(value, tuple)
            )
        if isinstance(value, Path):
            return ConfigNode(str(value), origin)
        if not isinstance(value, str | int | float | None):
            raise InputError(f"A config value must be a string, number, list or mapping, not {type(value).__name__}.")
        return ConfigNode(value, origin)

    return convert_value(config, 0)


class _YamlTreeBuilder:
    """A recursive-descent builder of config nodes from PyYAML parser events."""

    def __init__(self, events: Iterator[Any], origin: ConfigOrigin, errors: ErrorCollector, track_lines: bool) -> None:
        self.events, self.origin, self.errors, self.track_lines = events, origin, errors, track_lines
        self.anchors: dict[str, ConfigNode] = {}
        self.merged_count = 0

    def build_document(self) -> ConfigNode:
        """Build the only non-empty document of the stream."""
        nodes = (self._build_node(event, 0) for event in self.events if isinstance(event, yaml.NodeEvent))
        documents = [node for node in nodes if node.value != ""]
        if len(documents) > 1:
            raise InputError(f"{documents[1].location}: A second YAML document starts here. Give each its own file.")
        return documents[0] if documents else ConfigNode("", self.origin)

    def _build_node(self, event: Any, depth: int) -> ConfigNode:
        """Build the node that starts at `event`. An alias returns its anchor's node, without copying it."""
        node = ConfigNode(None, self.origin, event.start_mark.line + 1 if self.track_lines else 0)
        if depth > limits.MAX_CONFIG_DEPTH:
            raise InputError(f"{node.location}: {_DEPTH_LIMIT_MESSAGE}")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise InputError(f"{node.location}: The alias *{event.anchor} has no complete anchor before it.")
            return self.anchors[str(event.anchor)]
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            self.errors.add_error(node, "YAML tags are not supported. Put text that starts with '!' in quotes.")
        if isinstance(event, yaml.ScalarEvent):
            node = replace(node, value=event.value, is_unquoted=event.style is None and event.tag is None)
        elif isinstance(event, yaml.SequenceStartEvent):
            node = replace(node, value=_join_tuple_items(self._build_children(depth)))
        else:
            node = replace(node, value=self._build_mapping(depth))
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def _build_children(self, depth: int) -> Iterator[ConfigNode]:
        """Yield the nodes up to the end of the current sequence or mapping."""
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield self._build_node(event, depth + 1)

    def _build_mapping(self, depth: int) -> dict[str, ConfigNode]:
        """Build the entries of the current mapping. Explicit keys override those merged with `<<`."""
        explicit: dict[str, ConfigNode] = {}
        inherited: dict[str, ConfigNode] = {}
        children = self._build_children(depth)
        for key, child in _join_tuple_entries(zip(children, children, strict=True)):
            if not isinstance(key.value, str):
                self.errors.add_error(key, "A key must be a scalar, not a list or mapping.")
            elif key.value == "<<" and all(isinstance(item.value, dict) for item in child.as_list()):
                for item in reversed(child.as_list()):
                    inherited |= item.value
                    self.merged_count += len(item.value)
                    if self.merged_count > limits.MAX_CONFIG_VALUES:
                        raise _make_size_error(key)
            elif key.value in explicit:
                self.errors.add_error(key, _describe_duplicate_key(key.value, explicit[key.value]))
            else:
                explicit[key.value] = replace(child, line=key.line, has_unquoted_key=key.is_unquoted)
        return inherited | explicit


def _is_unclosed_tuple(node: ConfigNode) -> bool:
    """Return whether the node is the start of a tuple literal that YAML split at a comma, such as `(10`."""
    return (
        node.is_unquoted
        and node.value.startswith("(")
        and ")" not in node.value
        and len(node.value) < _MAX_TUPLE_LENGTH
    )


def _join_tuple_items(items: Iterator[ConfigNode]) -> list[ConfigNode]:
    """Rejoin the tuple literals in a flow sequence, such as `[(10, 90), (25, 75)]`."""
    joined: list[ConfigNode] = []
    for item in items:
        if joined and item.is_unquoted and _is_unclosed_tuple(joined[-1]):
            joined[-1] = replace(joined[-1], value=f"{joined[-1].value}, {item.value}")
        else:
            joined.append(item)
    return joined


def _join_tuple_entries(entries: Iterator[tuple[ConfigNode, ConfigNode]]) -> list[tuple[ConfigNode, ConfigNode]]:
    """Rejoin the tuple literals in a flow mapping, where YAML parses `90)` in `{a: (10, 90)}` as a key."""
    joined: list[tuple[ConfigNode, ConfigNode]] = []
    for key, child in entries:
        if joined and key.is_unquoted and child.value == "" and _is_unclosed_tuple(joined[-1][1]):
            previous_key, previous = joined[-1]
            joined[-1] = previous_key, replace(previous, value=f"{previous.value}, {key.value}")
        else:
            joined.append((key, child))
    return joined


def _check_expanded_size(root: ConfigNode) -> None:
    """Check the limits on depth and size with aliases expanded, which needs a traversal since they share nodes."""
    pending = [(root, 0)]
    value_count = character_count = 0
    while pending:
        node, depth = pending.pop()
        if isinstance(node.value, str):
            character_count += len(node.value)
        else:
            character_count += sum(map(len, node.value)) if isinstance(node.value, dict) else 0
            children = node.value.values() if isinstance(node.value, dict) else node.value
            pending += [(child, depth + 1) for child in children]
            value_count += len(children)
        if depth > limits.MAX_CONFIG_DEPTH:
            raise InputError(f"{node.location}: {_DEPTH_LIMIT_MESSAGE}")
        if value_count > limits.MAX_CONFIG_VALUES or character_count > limits.MAX_CONFIG_CHARACTERS:
            raise _make_size_error(root)


def _make_size_error(node: ConfigNode) -> InputError:
    """Return the error for a config whose expanded size exceeds the limit."""
    return InputError(
        f"{node.origin.name}: With its aliases expanded, the config exceeds the limit of "
        f"{limits.MAX_CONFIG_VALUES:,} values or {limits.MAX_CONFIG_CHARACTERS:,} characters."
    )


def _describe_syntax_error(error: yaml.MarkedYAMLError, text: str, origin: ConfigOrigin, track_lines: bool) -> str:
    """Format a PyYAML error with its location and a suggested correction."""
    problem, context = error.problem or "", error.context or ""
    starts_at_context = any(word in context for word in ("flow", "quoted", "simple key"))
    mark = error.context_mark if starts_at_context else error.problem_mark
    line = mark.line + 1 if mark else 0
    if "\\t" in problem:
        hint = "Use spaces, not tabs."
    elif "cannot start any token" in problem:
        hint = "Remove it, as with a Markdown fence, or put the value in quotes."
    elif "alias" in context:
        hint = "Put a pattern that starts with * in quotes."
    elif "escape" in problem:
        hint = "Write a path with backslashes in single quotes, or use forward slashes."
    elif "flow" in context or "quoted" in context:
        hint = "Close the bracket or quote that opens here, and put commas between values."
    else:
        hint = "Write `key: value` with a space after the colon, and indent the lines of a block equally."
    return (
        f"{ConfigNode(text, origin, line if track_lines else 0).location}: This is not valid YAML ({problem}). {hint}"
    )


def resolve_path(node: ConfigNode, key_name: str) -> Path:
    """Resolve the path in `node` against its source directory, expanding `~`. Errors name `key_name`."""
    return node.origin.directory / os.path.expanduser(node.as_text(key_name))  # noqa: PTH111 - Path raises on unknown users


def find_file(node: ConfigNode, key_name: str) -> str:
    """Resolve a path in a config, and check that it exists.

    Parameters
    ----------
    node : ConfigNode
        The path as written.
    key_name : str
        The key to name in an error. Any key except "labels" also accepts a set of shards.

    Returns
    -------
    str
        The resolved path.

    Raises
    ------
    InputError
        If there is no such file. The message suggests a similar name.
    """
    path = resolve_path(node, key_name)
    if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises on an overlong name
        return str(path)
    if key_name != "labels" and list_shards(str(path)):
        return str(path)
    if os.path.isdir(path):  # noqa: PTH112
        raise InputError(f"{key_name} takes a file, and '{node.value}' is a directory.")
    sibling_names = [file.name for file in path.parent.iterdir()] if os.path.isdir(path.parent) else []  # noqa: PTH112
    kind = "directory" if str(node.value).endswith(("/", os.sep)) else "file"
    suggestion = format_close_match(path.name, sibling_names)
    raise InputError(f"There is no {kind} '{node.value}' in {node.origin.directory}. {suggestion}".strip())


def format_relative_path(directory: Path, location: str) -> str:
    """Format a data location for a config file.

    Parameters
    ----------
    directory : Path
        The directory of the config.
    location : str
        A path, or the name of a published data set.

    Returns
    -------
    str
        A relative POSIX path if `location` is absolute and on the same drive, with `./` if it would match a bundled
        data set's name; otherwise `location`.
    """
    is_on_same_drive = Path(location).is_absolute() and Path(location).drive == directory.drive
    if not is_on_same_drive:
        return location
    relative = Path(os.path.relpath(location, directory)).as_posix()
    return f"./{relative}" if relative in load_catalog() else relative
