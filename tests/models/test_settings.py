import copy
import pickle
from types import MappingProxyType

import msgspec
import pytest
from rich.pretty import pretty_repr

from bide import Settings, UsageError
from tests.models.support import HI

FULL = Settings(
    temperature=0.5,
    stop=("a", "b"),
    reasoning_effort="low",
    safety={"HARM_CATEGORY_HARASSMENT": "BLOCK_NONE"},
    server_tools=["web_search", {"type": "mcp", "authorization": "secret"}],
    extra_body={"auth": {"token": "secret"}},
    extra_headers={"X-Key": "secret"},
)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("temperature", value) for value in (-0.1, "0.5", True, float("nan"), float("inf"))),
        ("top_p", 1.1),
        ("top_k", 1.5),
        ("max_tokens", 0),
        ("stop", [1]),
        ("seed", "7"),
        ("tool_choice", {"type": "auto"}),
        ("cache", "yes"),
        ("safety", ["BLOCK_NONE"]),
        ("response_schema", Settings),
        ("server_tools", {"type": "web_search"}),
        ("extra_body", "{}"),
        ("extra_headers", {"X-Key": b"secret"}),
    ],
)
def test_a_wrong_value_is_refused_by_name(name, value):
    with pytest.raises(UsageError, match=f"setting {name} is wrong") as caught:
        Settings(**{name: value})
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(("name", "right"), [("reasoning_effort", "medium"), ("server_tools", "web_search")])
def test_an_unknown_word_is_answered_with_the_known_ones(name, right):
    with pytest.raises(UsageError, match=f"'other'.*{right}"):
        Settings(**{name: "other"})


def test_one_string_is_a_list_of_one():
    assert Settings(stop="END", server_tools="web_search") == Settings(stop=["END"], server_tools=("web_search",))


def test_later_changes_to_the_arguments_do_not_reach_it():
    stop, headers = ["a"], {"A": "1"}
    settings = Settings(stop=stop, extra_headers=MappingProxyType(headers))
    stop.clear()
    headers.clear()
    assert (settings.stop, settings.extra_headers) == (["a"], {"A": "1"})


def test_what_the_right_side_sets_wins_even_if_it_is_falsy():
    left = Settings(temperature=1, cache=True, stop=["a"], seed=7)
    right = Settings(temperature=0, cache=False, stop=[])
    assert left | right == Settings(temperature=0, cache=False, stop=[], seed=7)
    assert left | None == left | Settings() == Settings() | left == left
    with pytest.raises(TypeError):
        left | {"seed": 1}


def test_extra_fields_merge_deeply_and_headers_in_any_case():
    left = Settings(extra_body={"config": {"a": 1, "b": [1]}, "c": 1}, extra_headers={"X-A": "1", "X-B": "1"})
    before = copy.deepcopy(left)
    both = left | Settings(extra_body={"config": {"b": [2]}}, extra_headers={"x-b": "2"})
    assert both.extra_body == {"config": {"a": 1, "b": [2]}, "c": 1}
    assert both.extra_headers == {"X-A": "1", "x-b": "2"}
    assert left == before


@pytest.mark.parametrize("show", [repr, str, pretty_repr])
def test_only_what_is_set_is_shown_and_no_key(show):
    assert show(Settings(seed=0)) == "Settings(seed=0)"
    assert "X-Key" in show(FULL) and "secret" not in show(FULL)


def test_it_survives_pickling_copying_and_json():
    stored = msgspec.json.decode(msgspec.json.encode(FULL), type=Settings)
    assert pickle.loads(pickle.dumps(FULL)) == copy.copy(FULL) == copy.deepcopy(FULL) == stored == FULL


async def test_a_calls_settings_override_the_models_own(server):
    server.add("Hi")
    model = server.model(settings=Settings(temperature=1, seed=7, extra_headers={"X-Team": "a"}))
    await model.generate(HI, settings=Settings(temperature=0, extra_headers={"x-team": "b"}))
    [request] = server.requests
    assert (request.body["temperature"], request.body["seed"], request.headers.get_all("X-Team")) == (0, 7, ["b"])
