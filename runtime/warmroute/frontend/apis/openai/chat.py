"""/v1/chat/completions: its body, how that becomes the neutral input, and its replies."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Annotated, Any, Literal, NotRequired

from msgspec import UNSET, UnsetType
from msgspec.structs import replace
from pydantic import BeforeValidator, ConfigDict, Field, model_validator, with_config
from typing_extensions import TypedDict

from warmroute.frontend.apis.bodies import Count, EmptyMeansUnset, Lenient, List
from warmroute.frontend.apis.openai import replies
from warmroute.frontend.apis.openai.generation import (
    GenerationBody,
    OpenAiFormatter,
    Reply,
    TopLogprobs,
    finite_logprob,
)
from warmroute.frontend.preprocess.input import ChatPrompt, GenerationInput, checked_tools, function_tool
from warmroute.frontend.settings import MAX_MESSAGES, MAX_TOOLS
from warmroute.protocol.deltas import Details, Logprob, ToolCall
from warmroute.protocol.errors import RequestError
from warmroute.protocol.requests import LogprobOptions
from warmroute.scheduling.sequence import OutputChunk

_open = with_config(ConfigDict(extra="allow"))


@_open
class ContentPart(TypedDict, total=False):
    """Text, or an image or another medium that vLLM can load, such as `image_url`."""

    type: str
    text: str | None
    refusal: str | None
    thinking: str | None


# The keys of these two are in the order in which vLLM gives them to a template, which may print them as JSON.
class CalledFunction(TypedDict):
    """The function that an earlier answer called."""

    arguments: NotRequired[str | dict[str, Any] | None]
    name: str


class PastCall(TypedDict):
    """A tool call in an earlier answer."""

    id: NotRequired[str]
    function: CalledFunction
    type: NotRequired[Literal["function"]]


def _as_parts(content: Any) -> Any:
    """A list of parts can have bare strings, and a single part can stand without its list."""
    if isinstance(content, dict):
        return [content]
    if isinstance(content, list):
        return [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return content


@_open
class Message(TypedDict):
    """One message of a chat."""

    role: str
    content: NotRequired[str | Annotated[List[ContentPart], BeforeValidator(_as_parts)] | None]
    refusal: NotRequired[str | None]
    name: NotRequired[str | None]
    reasoning: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    tool_calls: NotRequired[List[PastCall] | None]
    tool_call_id: NotRequired[str | None]
    function_call: NotRequired[Annotated[CalledFunction | None, EmptyMeansUnset]]


class Function(Lenient):
    """A function that the model may call."""

    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None

    def as_tool(self, *, defer_loading: bool | None = None) -> dict[str, Any]:
        is_deferred = defer_loading if self.defer_loading is None else self.defer_loading
        tool = function_tool(self.name, self.description, self.parameters, strict=self.strict, is_deferred=is_deferred)
        return tool if defer_loading is None else tool | {"defer_loading": defer_loading}


class Tool(Lenient):
    """A tool that the model may call."""

    type: Literal["function"] = "function"
    function: Function
    defer_loading: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _wrap_flat_form(cls, fields: Any) -> Any:
        """The Responses API has a function's fields in the tool itself, and some clients send that form here too."""
        is_flat = isinstance(fields, dict) and "name" in fields and "function" not in fields
        return {"type": fields.get("type") or "function", "function": fields} if is_flat else fields


class Conversation(Lenient):
    """The fields that make a chat's prompt, for /v1/chat/completions and /tokenize."""

    messages: Annotated[List[Message], Field(max_length=MAX_MESSAGES)]
    tools: Annotated[List[Tool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    functions: Annotated[List[Function], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    """The older form of tools. A call then comes back as function_call."""
    add_generation_prompt: bool | None = None
    """True unless the final message is continued."""
    continue_final_message: bool = False
    documents: List[dict[str, str]] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    @property
    def opens_a_turn(self) -> bool:
        return not self.continue_final_message if self.add_generation_prompt is None else self.add_generation_prompt

    def to_chat(self) -> ChatPrompt:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message and add_generation_prompt are both true: a chat can end in only one way"
            raise RequestError(message, param="continue_final_message")
        if "chat_template" in self.chat_template_kwargs:
            message = "chat_template_kwargs cannot bring a template: give the workers --chat-template"
            raise RequestError(message, param="chat_template_kwargs")
        return ChatPrompt(
            messages=self._history(),
            tools=self._offered_tools(),
            add_generation_prompt=self.opens_a_turn,
            continue_final_message=self.continue_final_message,
            documents=self.documents,
            reasoning_effort=self.reasoning_effort,
            template_kwargs=self.chat_template_kwargs,
        )

    def _offered_tools(self) -> list[dict[str, Any]]:
        if self.tools and self.functions:
            raise RequestError("tools and functions are two forms of one thing: send tools alone", param="functions")
        tools = [function.as_tool() for function in self.functions]
        tools += [tool.function.as_tool(defer_loading=tool.defer_loading) for tool in self.tools]
        return checked_tools(tools, param="functions" if self.functions else "tools")

    def _history(self) -> list[dict[str, Any]]:
        """Returns the messages, with the calls and results of `functions` in the form that tools have."""
        if not self.messages:
            raise RequestError("messages is empty: give at least one", param="messages")
        messages: list[dict[str, Any]] = list(map(dict, self.messages))
        call_id = ""
        for number, message in enumerate(messages):
            if call := message.pop("function_call", None):
                # Mistral's templates want nine letters or digits.
                call_id = f"call{number:05}"
                message["tool_calls"] = [{"id": call_id, "function": call, "type": "function"}]
            elif message["role"] == "function":
                message |= {"role": "tool", "tool_call_id": call_id}
        return messages


class NamedFunction(Lenient):
    """The function that the model must call."""

    name: str


class NamedTool(Lenient):
    """The tool that the model must call."""

    type: Literal["function"] = "function"
    function: NamedFunction


class ChatBody(GenerationBody, Conversation):
    """A chat to answer."""

    max_tokens: Count | None = Field(None, ge=0)
    """With no limit, the answer can fill the context."""
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: Annotated[Literal["none", "auto", "required"] | NamedTool | None, EmptyMeansUnset] = None
    function_call: Annotated[Literal["none", "auto"] | NamedFunction | None, EmptyMeansUnset] = None
    """The older form of tool_choice."""
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    # The template writes the special tokens, so the tokenizer must not add a second BOS.
    add_special_tokens: bool = False

    @property
    def answer_role(self) -> str:
        return "assistant" if self.opens_a_turn else self.messages[-1]["role"]

    def to_input(self) -> GenerationInput:
        if (max_tokens := self.max_completion_tokens or self.max_tokens) == 0:
            raise RequestError("max_tokens is 0: ask for at least 1, or leave it out", param="max_tokens")
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs: set that to true", param="top_logprobs")
        choice = self.function_call or self.tool_choice or "auto"
        function = choice.function if isinstance(choice, NamedTool) else choice
        is_older_form = self.function_call or (self.functions and not self.tool_choice)
        chat = replace(
            self.to_chat(),
            tool_choice=function
            if isinstance(function, str)
            else {"type": "function", "function": {"name": function.name}},
            tool_choice_param="function_call" if is_older_form else "tool_choice",
            # A function_call is one call.
            parallel_tool_calls=self.parallel_tool_calls and not self.functions,
            include_reasoning=self.include_reasoning,
            original_json=self._json_for_engine,
        )
        logprobs_param = "top_logprobs" if self.top_logprobs else "logprobs"
        return replace(
            self._shared_input(),
            prompts=[chat],
            prompt_param="messages",
            add_special_tokens=self.add_special_tokens,
            echo=self.echo and self.messages[-1]["role"] == self.answer_role,
            max_tokens=max_tokens,
            logprobs=LogprobOptions(self.top_logprobs, logprobs_param) if self.logprobs else None,
            shows_tokens_param="logprobs" if self.logprobs else "return_token_ids" if self.return_token_ids else None,
        )

    def _json_for_engine(self) -> bytes:
        # The choices and the echo are the frontend's work.
        return self.model_dump_json(exclude_unset=True, by_alias=True, exclude={"n", "echo"}).encode()


class ChatFormatter(OpenAiFormatter[ChatBody]):
    """Builds the replies of /v1/chat/completions."""

    id_prefix = "chatcmpl-"

    def whole_reply(self, chunks: Sequence[OutputChunk]) -> Reply:
        choices = []
        for chunk in chunks:
            choices.append(choice := self._choice(chunk))
            choice.message = message = replies.AnswerMessage(self._body.answer_role, None, None, None)
            if chunk.details:
                self._add_details(message, chunk.details, is_chunk=False)
            text = self._context.echo(0) + chunk.text
            if text or not (chunk.details and (chunk.details.reasoning or chunk.details.tool_calls)):
                message.content = text
        return replies.ChatCompletion(
            *(self._id, "chat.completion", self._created, self._model_name, choices, self._usage()),
            prompt_token_ids=self._prompt_ids(),
            prompt_logprobs=self._prompt_logprobs(chunks[0]),
        )

    def opening_replies(self) -> list[Reply]:
        delta = replies.AnswerMessage(self._body.answer_role, self._context.echo(0))
        opening: list[Reply] = []
        for index in range(self._body.n):
            choice = replies.ChatChoice(index=index, delta=delta, logprobs=None, finish_reason=None)
            opening.append(reply := self._reply([choice], self._usage_so_far(index)))
            reply.prompt_token_ids = self._prompt_ids()
        return opening

    def chunk_reply(self, chunk: OutputChunk) -> Reply:
        choice = self._choice(chunk)
        choice.delta = delta = replies.AnswerMessage(content=chunk.text)
        if details := chunk.details:
            self._add_details(delta, details, is_chunk=True)
            if not chunk.text and (details.reasoning or details.tool_calls):
                delta.content = UNSET
        return self._reply([choice], self._usage_so_far(chunk.index))

    def _reply(
        self, choices: list[replies.ChatChoice], usage: replies.TokenUsage | UnsetType
    ) -> replies.ChatCompletion:
        return replies.ChatCompletion(
            self._id, "chat.completion.chunk", self._created, self._model_name, choices, usage
        )

    def _prompt_ids(self) -> list[int] | UnsetType:
        if not self._body.return_token_ids:
            return UNSET
        # Where workers render the prompt, only the choices that have begun know it.
        return max((list(sequence.prompt_ids) for sequence in self._context.sequences), key=len)

    def _choice(self, chunk: OutputChunk) -> replies.ChatChoice:
        choice = replies.ChatChoice(index=chunk.index, logprobs=None, finish_reason=chunk.finish_reason)
        if chunk.finish_reason:
            choice.stop_reason = chunk.details.stop_reason if chunk.details else None
            if chunk.finish_reason == "tool_calls" and self._body.functions:
                choice.finish_reason = "function_call"
        if self._body.return_token_ids:
            choice.token_ids = chunk.token_ids
        if self._body.logprobs:
            choice.logprobs = replies.ChatLogprobs(
                [
                    replies.TokenLogprob(
                        *self._token_logprob(position[0]),
                        [
                            replies.TopLogprob(*self._token_logprob(entry))
                            for entry in position[: self._body.top_logprobs]
                        ],
                    )
                    for position in (chunk.details.logprobs if chunk.details else ())
                ]
            )
        return choice

    def _token_logprob(self, entry: Logprob) -> tuple[str, float, tuple[int, ...]]:
        return self._token(entry), finite_logprob(entry), _utf8(entry.text)

    def _add_details(self, message: replies.AnswerMessage, details: Details, *, is_chunk: bool) -> None:
        if details.reasoning:
            message.reasoning = details.reasoning
        if details.tool_calls and self._body.functions:
            message.function_call = _function(details.tool_calls[0])
        elif details.tool_calls:
            message.tool_calls = [
                replies.ToolCall(
                    index=call.index if is_chunk else UNSET,
                    id=call.id or UNSET,
                    type="function" if call.id else UNSET,
                    function=_function(call),
                )
                for call in details.tool_calls
            ]


@lru_cache(maxsize=4096)
def _utf8(text: str) -> tuple[int, ...]:
    return tuple(text.encode())


def _function(call: ToolCall) -> replies.FunctionCall:
    return replies.FunctionCall(name=UNSET if call.name is None else call.name, arguments=call.arguments)
