"""The summary of one cross-validated estimate, as `fit --json` prints it and a model file stores it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_args

from nnfuse.engine.array_checks import check_condition
from nnfuse.serialization import SerializedKey

ProtocolName = Literal["rows", "groups", "blocks", "time"]


@dataclass(frozen=True)
class ProtocolEstimate:
    """The scores under one validation protocol.

    Attributes
    ----------
    protocol : {"rows", "groups", "blocks", "time"}
        What a fold holds out.
    column : str or None
        The column that defines the groups or times.
    scope : str
        The data that the estimate applies to, such as "new subjects".
    scores : Mapping[str, float | None]
        By score name, with the requested or default score first; None if undefined.
    interval : tuple of float, or None
        The 95% confidence interval of the first score.
    """

    protocol: Annotated[ProtocolName, SerializedKey("protocol")]
    column: Annotated[str | None, SerializedKey("column")]
    scope: Annotated[str, SerializedKey("scope")]
    scores: Annotated[Mapping[str, float | None], SerializedKey("scores")]
    interval: Annotated[tuple[float, float] | None, SerializedKey("interval")]

    @property
    def first_score(self) -> str:
        """The name of the score that `interval` applies to."""
        return next(iter(self.scores))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Parse a serialized estimate. Raises ValueError, TypeError or KeyError if it is malformed."""
        scores = {name: None if value is None else float(value) for name, value in stored["scores"].items()}
        is_valid = isinstance(stored["scope"], str) and isinstance(stored["column"], str | None) and scores
        check_condition(
            is_valid and stored["protocol"] in get_args(ProtocolName),
            "an estimate has an invalid protocol, column, scope or scores",
        )
        interval = stored["interval"] and (float(stored["interval"][0]), float(stored["interval"][1]))
        return cls(stored["protocol"], stored["column"], stored["scope"], scores, interval or None)
