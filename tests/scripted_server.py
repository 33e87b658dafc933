"""A real server whose model says what its prompt tells it to.

Each [[...]] in a conversation is one of the assistant's turns, in order, and PROMPT in one stands for the whole prompt.
A prompt with SLOWLY takes 10 ms a token, and one with CRASH ends its process after three tokens.
A grammar still holds: where it forbids the script's token, the model takes the first that it allows.
"""

import functools
import os
import re
import sys
import time
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from meshserve.serving.cli import main
from meshserve.serving.cluster import process_manager, rank_process
from meshserve.serving.engine.core import Engine
from meshserve.serving.engine.scheduler.capacity import Capacity
from meshserve.serving.protocol.engine_messages import EngineInfo
from tests.scripted_runner import ScriptedRunner
from tests.tiny_models import EOS, write_model

PROGRAM = [sys.executable, "-m", "tests.scripted_server"]
MAX_MODEL_LEN = 4096
TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"
TEMPLATE = """\
{%- if tools %}tools, called with <tool_call>{"name": ...}: {{ tools | tojson }}<eot>{% endif %}
{%- if reasoning_effort %}effort: {{ reasoning_effort }}<eot>{% endif %}
{%- for message in messages %}{{ message.role }}:
{%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}{{ message.content }}
{%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}
{%- if message.tool_call_id %} ({{ message.tool_call_id }}){% endif %}<eot>{% endfor %}
{%- if add_generation_prompt %}assistant:{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"""


def write_scripted_model(folder):
    """Its tags are special tokens."""
    write_model("llama3", folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


class ScriptedRank(rank_process.RankProcess):
    def run(self, rank, assignment, config, folder):
        tokenizer = Tokenizer.from_file(str(Path(config.model, "tokenizer.json")))

        @functools.cache
        def reply_to(prompt_ids):
            prompt = tokenizer.decode(prompt_ids, skip_special_tokens=False)
            turns = re.findall(r"\[\[(.*?)\]\](?!\])", prompt, re.DOTALL) or [""]
            reply = turns[min(prompt.count("<eot>assistant:"), len(turns)) - 1]
            quoted = re.sub(r"\[\[.*?\]\]", "", prompt, flags=re.DOTALL).replace("<", "(").replace(">", ")")
            return tokenizer.encode(reply.replace("PROMPT", quoted), add_special_tokens=False).ids

        @functools.cache
        def has_word(prompt_ids, word):
            return word in tokenizer.decode(prompt_ids)

        def script(request, position):
            if has_word(tuple(request.prompt), "CRASH") and position >= len(request.prompt) + 3:
                os._exit(3)
            time.sleep(0.01 * has_word(tuple(request.prompt), "SLOWLY"))
            return [*reply_to(tuple(request.prompt))[position - len(request.prompt) :], EOS][0]

        runner = ScriptedRunner(Capacity(2048, 16, MAX_MODEL_LEN, 8, 512), script)
        runner.vocab_size = tokenizer.get_vocab_size()
        self.progress.enter(None)
        self.send(EngineInfo(runner.vocab_size, MAX_MODEL_LEN, "float32", "cpu", 1, "none", 2048, 16))
        Engine(runner, config, self.inbox).run(self.send, self.progress)


if __name__ == "__main__":
    if "--as-rank" in sys.argv:
        rank_process.main(ScriptedRank)
    else:
        process_manager.COMMAND = [*PROGRAM, "--as-rank"]
        main()
