"""The bodies of OpenAI's requests. A field is honoured, or refused by its name."""

import json
from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import Field

from .api_errors import ApiError

MAX_TEXTS = 2048

Id = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Ids = Annotated[list[Id], Field(min_length=1)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]
Nothing = Annotated[list[Any], Field(max_length=0)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Texts = Annotated[list[str] | list[Ids], Field(min_length=1, max_length=MAX_TEXTS)]


def _as_texts(value: Any) -> Any:
    """One string, or one list of ids, stands for a list of them."""
    is_ids = isinstance(value, list) and bool(value) and isinstance(value[0], int)
    return [value] if isinstance(value, str) or is_ids else value


OneOrMoreTexts = Annotated[Texts, pydantic.BeforeValidator(_as_texts)]


class _Object(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, value: Any) -> Any:
        return {k: v for k, v in value.items() if v is not None} if type(value) is dict else value


class _Request(_Object):
    model: str | None = None
    user: str | None = None
    safety_identifier: str | None = None


class _StreamOptions(_Object):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generation(_Request):
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    stop: Annotated[list[Stop], Field(max_length=16), pydantic.BeforeValidator(_as_texts)] = []
    max_tokens: Count | None = None
    temperature: float = Field(1, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[
        Annotated[str, Field(pattern="^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    seed: int | None = None
    # These are not OpenAI's, but those of other servers with its API.
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)
    ignore_eos: bool = False

    def settings(self, choice: int) -> dict[str, Any]:
        """For Generator.stream. Each choice of a request has a seed of its own."""
        names = "stop max_tokens temperature min_p presence_penalty frequency_penalty"
        return {name: getattr(self, name) for name in [*names.split(), "repetition_penalty"]} | {
            "top_p": self.top_p or None,
            "top_k": 1 if self.top_p == 0 else max(self.top_k or 0, 0) or None,
            "seed": None if self.seed is None else (self.seed + (choice << 40)) % 2**63,
            "logit_bias": {int(token): bias for token, bias in self.logit_bias.items()},
            "ignore_end_tokens": self.ignore_eos,
        }


class _TextPart(_Object):
    type: Literal["text"]
    text: str


def _as_parts(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[_TextPart], pydantic.BeforeValidator(_as_parts)]
    annotations: Nothing = []
    tool_calls: Nothing = []


class _TextFormat(_Object):
    type: Literal["text"]


class ChatRequest(Generation):
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    chat_template_kwargs: dict[str, bool] = {}
    response_format: _TextFormat | None = None
    modalities: list[Literal["text"]] = []
    tools: Nothing = []
    tool_choice: Literal["none", "auto"] = "none"
    store: Literal[False] = False

    def prompts(self) -> list[Any]:
        return [
            [
                {
                    "role": "system" if message.role == "developer" else message.role,
                    "content": "\n".join(part.text for part in message.content),
                }
                for message in self.messages
            ]
        ]

    def settings(self, choice: int) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "max_tokens differs from max_completion_tokens", param="max_tokens")
        return super().settings(choice) | {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
            "template_switches": self.chat_template_kwargs,
        }


class CompletionRequest(Generation):
    prompt: OneOrMoreTexts
    max_tokens: Count | None = 16
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: Literal[False] = False
    best_of: Literal[1] = 1

    def prompts(self) -> list[Any]:
        return self.prompt

    def settings(self, choice: int) -> dict[str, Any]:
        return super().settings(choice) | {"logprobs": self.logprobs}


class EmbeddingRequest(_Request):
    input: OneOrMoreTexts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ApiError(400, f"{key[:100]} is given twice", param=key[:100])
        found[key] = value
    return found


_Kind = TypeVar("_Kind", bound=_Request)


def parse(kind: type[_Kind], body: bytes) -> _Kind:
    try:
        document = json.loads(body, object_pairs_hook=_unique_keys)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    try:
        return kind.model_validate(document)
    except pydantic.ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
    steps = (f"[{s}]" if isinstance(s, int) else f".{s}" for s in first["loc"] if "[" not in str(s))
    param = "".join(steps)[1:200]
    is_unknown = first["type"] == "extra_forbidden"
    message = "is not supported" if is_unknown else first["msg"].split(" or instance of")[0]
    code = "unsupported_parameter" if is_unknown else "invalid_value"
    raise ApiError(400, f"{param or 'the body'}: {message}", param=param or None, code=code)
