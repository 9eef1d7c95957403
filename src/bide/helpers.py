"""What bide's own toolsets and servers are built with, for writing others like them."""

from bide.blocks import MAX_MEDIA_BYTES
from bide.functions import annotation_of, in_thread, resolved
from bide.models.failures import redacted, secrets_in
from bide.models.schemas import narrowed, rewritten
from bide.schemas import as_object, result_json, schema_problem
from bide.tools.toolset import with_digest

__all__ = [
    "MAX_MEDIA_BYTES",
    "annotation_of",
    "as_object",
    "in_thread",
    "narrowed",
    "redacted",
    "resolved",
    "result_json",
    "rewritten",
    "schema_problem",
    "secrets_in",
    "with_digest",
]
