"""Loading and calling user-supplied functions, and tracing the files that they depend on."""

from cfg_core.user_code.calling import accepts_argument, is_code_reference, validate_signature, wrap_user_errors
from cfg_core.user_code.code import UserCode

__all__ = ["UserCode", "accepts_argument", "is_code_reference", "validate_signature", "wrap_user_errors"]
