"""Anthropic's Messages API: /v1/messages. A request is translated into a chat completion's."""
