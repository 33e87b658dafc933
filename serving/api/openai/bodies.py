"""The bodies of the HTTP requests. Only types are checked here; values go through the same checks as on every API."""

from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt

from meshserve.serving.api.context import MAX_REQUEST_ID
from meshserve.serving.frontend.inputs.tools import MAX_TOOLS

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Body(BaseModel):
    """What every request has."""

    # Clients send fields that are meant for other servers.
    model_config = ConfigDict(extra="allow")

    model: str | None = None


class StreamOptions(BaseModel):
    """Whether a stream reports its usage, at the end or in every chunk."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class NamedSchema(BaseModel):
    """The JSON schema in a `response_format`."""

    json_schema: dict[str, Any] = Field(alias="schema")


class ResponseFormat(BaseModel):
    """OpenAI's way to request structured output."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class SamplingFields(Body):
    """The fields that `SamplingParams` takes as they are."""

    n: StrictInt | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: Any = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[str, float] | None = None
    prompt_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None


class GenerationBody(SamplingFields):
    """The fields that completions and chat completions have in common."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: dict[str, Any] | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    cache_salt: str | None = None
    priority: int | None = None
    request_id: str | None = Field(None, max_length=MAX_REQUEST_ID)
    kv_transfer_params: dict[str, Any] | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: bool | None = None


class CompletionBody(GenerationBody):
    """A request to continue one or more prompts."""

    prompt: Any = Field(description="A string, a list of token ids, or a list of either.")
    logprobs: int | None = None


class Function(BaseModel):
    """A function that the model may call."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class Tool(BaseModel):
    """An entry of `tools`."""

    type: Literal["function"] = "function"
    function: Function


class ConversationFields(BaseModel):
    """The fields that go to the chat template."""

    tools: list[Tool] | None = Field(None, max_length=MAX_TOOLS)
    tool_choice: Any = Field(None, description='"none", "auto", "required", a function by name, or allowed_tools.')
    parallel_tool_calls: bool | None = None
    reasoning_effort: ReasoningEffort | None = None
    documents: list[dict[str, Any]] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class ChatBody(GenerationBody, ConversationFields):
    """A request to answer a conversation."""

    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    include_reasoning: bool | None = None


class TokenizeBody(Body, ConversationFields):
    """A request for the token ids of a prompt or a conversation."""

    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(Body):
    """A request for the text of token ids."""

    tokens: list[StrictInt]


class PoolingBody(Body):
    """What the requests to a model that embeds or classifies have in common."""

    truncate_prompt_tokens: int | None = None
    use_activation: bool | None = Field(
        None, validation_alias=AliasChoices("use_activation", "normalize", "activation")
    )
    dimensions: int | None = None
    prompt_name: str | None = None
    truncation_side: Literal["right"] | None = None
    cache_salt: str | None = None
    priority: int | None = None
    request_id: str | None = Field(None, max_length=MAX_REQUEST_ID)


class ClassifyBody(PoolingBody):
    """A request for the classes of one or more inputs."""

    input: Any = Field(description="A string, a list of token ids, or a list of either.")
    add_special_tokens: bool | None = None


class EmbeddingBody(ClassifyBody):
    """A request for the embeddings of one or more inputs."""

    encoding_format: Literal["float", "base64"] | None = None
    # Of the numbers in base64. Any other value would be read back as different numbers.
    embed_dtype: Literal["float32"] | None = None
    endianness: Literal["native", "little"] | None = None


class ScoreBody(PoolingBody):
    """A request to score one query against each document, or each query against its own."""

    queries: Any = Field(validation_alias=AliasChoices("queries", "text_1", "data_1"))
    documents: Any = Field(validation_alias=AliasChoices("documents", "items", "text_2", "data_2"))


class RerankBody(PoolingBody):
    """A request to sort documents by their scores for a query, as in Cohere's and Jina's APIs."""

    query: str
    documents: list[Any]
    top_n: int | None = Field(None, ge=0)
    return_documents: bool | None = None
