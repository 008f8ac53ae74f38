"""A request that is not answered."""

from __future__ import annotations

from typing import Any

from despina.models.errors import ModelError


class ApiError(ModelError):
    """`param` is the field at fault, and `code` is OpenAI's name for the fault, by which clients recognise some."""

    def __init__(self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None) -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.param, self.status, self.code = param, status, code

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}
