"""The routes under /v1/responses."""

from fastapi import APIRouter, Request, Response

from meshserve.serving.api.openai.blocks import count_tokens
from meshserve.serving.api.openai.bodies import ChatBody
from meshserve.serving.api.openai.errors import json_response
from meshserve.serving.api.openai.handler import to_json
from meshserve.serving.api.openai.responses.reply import Responses
from meshserve.serving.api.openai.responses.request import ResponsesBody, as_chat
from meshserve.serving.api.openai.responses.store import ResponseStore

router = APIRouter(prefix="/v1/responses")


@router.post("")
async def create_response(body: ResponsesBody, request: Request) -> Response:
    state = request.app.state
    chat, input_items = await state.service.in_a_thread(None, _translate, body, state.responses)
    return Responses(body, chat, state.service, state.responses, input_items)


@router.post("/input_tokens")
async def count_input_tokens(body: ResponsesBody, request: Request) -> Response:
    state = request.app.state
    chat, _ = await state.service.in_a_thread(None, _translate, body, state.responses)
    count = await count_tokens(chat, state.service, "input")
    return json_response({"object": "response.input_tokens", "input_tokens": count})


@router.get("/{response_id}")
async def retrieve_response(response_id: str, request: Request) -> Response:
    return json_response(request.app.state.responses.response(response_id))


@router.delete("/{response_id}")
async def delete_response(response_id: str, request: Request) -> Response:
    request.app.state.responses.delete(response_id)
    return json_response({"id": response_id, "object": "response.deleted", "deleted": True})


def _translate(body: ResponsesBody, store: ResponseStore) -> tuple[ChatBody, str | None]:
    """The request as a chat completion's, and the JSON of its whole conversation if that is to be stored."""
    items = store.conversation(body.previous_response_id) if body.previous_response_id else []
    for item in body.items:
        is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
        items.append(store.item(str(item.get("id"))) if is_reference else item)
    return as_chat(body, items), to_json(items) if store.max_bytes and body.store is not False else None
