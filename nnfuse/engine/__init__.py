"""The evaluation engine: classifier interface, method and model records, and the one path to tune, fit and predict."""

from nnfuse.data.table import TrainingSet
from nnfuse.engine.base import FitnessHistory, MethodSpec, Model, get_max_k, get_shared_search_key
from nnfuse.engine.batch_runner import EvaluationFailure, EvaluationResult
from nnfuse.engine.evaluation import can_skip_refits, evaluate_leave_one_out, evaluate_methods
from nnfuse.engine.predictor import Predictor
from nnfuse.engine.tuning import describe_tuning, resolve_objective
from nnfuse.engine.validation import check_method, check_model, estimate_fit_bytes, find_k_limit_violation

__all__ = [
    "EvaluationFailure",
    "EvaluationResult",
    "FitnessHistory",
    "MethodSpec",
    "Model",
    "Predictor",
    "TrainingSet",
    "can_skip_refits",
    "check_method",
    "check_model",
    "describe_tuning",
    "estimate_fit_bytes",
    "evaluate_leave_one_out",
    "evaluate_methods",
    "find_k_limit_violation",
    "get_max_k",
    "get_shared_search_key",
    "resolve_objective",
]
