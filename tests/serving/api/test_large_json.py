import json

from hypothesis import given, settings
from hypothesis import strategies as st

from meshserve.serving.api.openai.large_json import json_pieces

VALUES = st.recursive(
    st.none() | st.integers() | st.text(max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_the_pieces_make_the_document(value):
    document = {"choices": [{"a": value}, {"a": value}], "b": value}
    assert "".join(json_pieces(document)) == json.dumps(document, separators=(",", ":"))
