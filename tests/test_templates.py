import dataclasses
import datetime
import enum
import subprocess
import sys
from decimal import Decimal

import pydantic
import pytest

from bide import Message, ToolCall, UsageError
from bide.messages import Image, Text
from bide.templates import History, MissingVariable, PromptTemplate

CAT, DOG = Image.from_url("https://example.com/cat.png"), Image.from_bytes(b"woof", "image/png", "dog.png")
CHAT = [Message.user("Hi {role} {{ role }}"), Message.assistant("Hello")]


class Order(pydantic.BaseModel):
    day: datetime.date


@dataclasses.dataclass
class Line:
    price: Decimal


class Risk(enum.Enum):
    HIGH = "high"


def content(text, syntax="brace", /, **variables):
    [message] = PromptTemplate(text, syntax=syntax).format(variables)
    return [block.text if isinstance(block, Text) else block for block in message.content]


@pytest.fixture(params=["brace", "jinja"])
def template(request):
    """Makes a template in each syntax, from parts in which a variable is written <name>."""
    left, right = ("{", "}") if request.param == "brace" else ("{{ ", " }}")

    def written(part):
        if isinstance(part, Message):
            return Message(part.role, tuple(Text(written(b.text)) if isinstance(b, Text) else b for b in part.content))
        return part.replace("<", left).replace(">", right) if isinstance(part, str) else part

    return lambda *parts: PromptTemplate(*map(written, parts), syntax=request.param)


def test_variables_and_a_history_become_messages(template):
    prompt = template(Message.system("You are <role>.\n"), History("chat"), "<问题>", Message.assistant("As <role>:"))
    assert prompt.format({"role": "a cat", "chat": CHAT, "unused": 1}, 问题="a < b & 'c'", role="a poet") == [
        Message.system("You are a poet.\n"),
        *CHAT,
        Message.user("a < b & 'c'"),
        Message.assistant("As a poet:"),
    ]
    assert prompt.variables == {"role", "chat", "问题"}


def test_a_variable_may_be_named_like_a_parameter(template):
    assert template("<variables> <more>").format(variables=1, more=2) == [Message.user("1 2")]


def test_every_missing_variable_is_named(template):
    with pytest.raises(MissingVariable, match="'a', 'chat', 'z'"):
        template("<z> <given> <a>", History("chat")).format(given=1)


def test_a_value_is_never_expanded(template):
    sly = r"{secret} {{ secret }} {{secret}} {% raise %} \1"
    assert template("<text> <secret>").format(text=sly, secret="x") == [Message.user(f"{sly} x")]


@pytest.mark.parametrize("given", [{}, {"chat": None}, {"chat": []}])
def test_an_optional_history_may_be_absent(given):
    prompt = PromptTemplate(History("chat", optional=True), "Go")
    assert prompt.format(given) == [Message.user("Go")]
    assert (prompt.variables, prompt.optional_variables) == (set(), {"chat"})


@pytest.mark.parametrize("chat", [None, "", "Hi", CHAT[0], [{"role": "user", "content": "Hi"}]])
def test_a_history_must_be_a_list_of_messages(chat):
    with pytest.raises(UsageError, match="'chat' must be a list of messages"):
        PromptTemplate(History("chat")).format(chat=chat)


def test_messages_without_placeholders_are_passed_on_as_they_are():
    call = ToolCall("look", {"for": "{x}"}, "1")
    example = [Message.assistant(Text("Looking", provider="p", opaque="signed"), call), Message.tool(call, "{x}")]
    assert all(a is b for a, b in zip(PromptTemplate(*example).format(), example, strict=True))


def test_text_is_filled_around_media_and_media_is_spliced_into_text(template):
    [message] = template(Message.user("For <name>:", CAT, "Is <photo> like it? <photo>")).format(name="Ann", photo=DOG)
    assert message == Message.user("For Ann:", CAT, "Is ", DOG, " like it? ", DOG)


def test_a_list_with_media_is_spliced_in_order(template):
    assert template("<all>").format(all=(CAT, " or ", 2, DOG)) == [Message.user(CAT, " or 2", DOG)]


def test_an_empty_value_leaves_its_message_in_place(template):
    assert template("<text>").format(text="") == [Message.user("")]


def test_no_text_can_forge_a_splice_even_with_a_mark_of_an_earlier_call():
    seen = []
    prompt = PromptTemplate("{{ text }}{{ photo }}{{ spy(photo ~ '') or '' }}", syntax="jinja")
    prompt.format(text="", photo=CAT, spy=seen.append)
    assert prompt.format(text=seen[0], photo=DOG, spy=seen.append) == [Message.user(seen[0], DOG)]


def test_media_that_a_filter_cut_short_is_an_error():
    with pytest.raises(UsageError, match="cut a media block short"):
        content("{{ photo|truncate(60) }}", "jinja", photo=CAT)


def test_a_placeholder_in_a_url_is_refused(template):
    with pytest.raises(UsageError, match=r"Part 2 .* placeholder in a URL"):
        template("Hi", Message.user(Image.from_url("https://example.com/{id}/{{ id }}.png")))


def test_braces_are_those_of_instructions():
    text = '{team}{absent?} {{team}} {user:name} {"a": {n}} ${HOME} { team } {}'
    prompt = PromptTemplate(text)
    [message] = prompt.format({"user:name": "Ann"}, team="ops", n=0)
    assert message.text == 'ops {team} Ann {"a": 0} ${HOME} { team } {}'
    assert (prompt.variables, prompt.optional_variables) == ({"team", "user:name", "n"}, {"absent"})


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (None, ""),
        (False, "false"),
        ({"元": [1.5, None]}, '{"元":[1.5,null]}'),
        (Order(day=datetime.date(2030, 1, 2)), '{"day":"2030-01-02"}'),
        ([Line(Decimal("1.10"))], '[{"price":"1.10"}]'),
        (datetime.date(2030, 1, 2), "2030-01-02"),
        (Risk.HIGH, "high"),
    ],
)
def test_in_braces_what_is_no_text_is_written_as_json(value, text):
    assert content("{value}", value=value) == [text]


@pytest.mark.parametrize("value", [object(), CHAT, {"photo": DOG}, b"\xff"])
def test_in_braces_a_value_without_a_text_is_refused_by_name(value):
    with pytest.raises(UsageError, match=r"\{value\} can't be filled in"):
        content("{value}", value=value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{% for p in photos %}{{ p.name }}: {{ p }}{% endfor %}", ["cat.png: ", CAT, "dog.png: ", DOG]),
        ("{{ photos|join(' or ') }}", [CAT, " or ", DOG]),
        ("{{ 'See ' ~ photos[1] }}", ["See ", DOG]),
        ("{{ post.photo }}!", [DOG, "!"]),
        ("{% macro show() %}a{{ post.photo }}{% endmacro %}{{ show()|upper }}", ["A", DOG]),
    ],
)
def test_jinja_splices_media_from_loops_filters_and_macros(text, expected):
    assert content(text, "jinja", photos=[CAT, DOG], post={"photo": DOG}) == expected


def test_jinja_requires_neither_what_it_checks_for_nor_what_it_sets():
    text = (
        "{% if note is defined %}{{ note }}{% endif %}{{ tone|default('dry') }} "
        "{% if n %}{% set word = 'some' %}{% else %}{% set word = 'no' %}{% endif %}"
        "{% for i in range(n) %}{{ word }}{% endfor %}"
    )
    prompt = PromptTemplate(text, syntax="jinja")
    assert prompt.variables == {"n"}
    assert prompt.format(n=1) == [Message.user("dry some")]
    assert prompt.format(n=0, note="! ", tone="warm") == [Message.user("! warm ")]


@pytest.mark.parametrize("text", ["{{ order.totl }}", "{% if order.totl %}x{% endif %}", "{% set totl = totl + 1 %}"])
def test_jinja_names_a_missing_attribute(text):
    with pytest.raises(MissingVariable, match="'totl'"):
        content(text, "jinja", order={"total": 1})


def test_jinja_prints_no_function_in_place_of_a_value():
    assert content("{{ namespace }}", "jinja", namespace="prod") == ["prod"]
    with pytest.raises(UsageError, match="Namespace"):
        content("{{ namespace }}", "jinja")
    with pytest.raises(UsageError, match="method items"):
        content("{{ order.items }}", "jinja", order={"items": [1]})


@pytest.mark.parametrize("text", ["{{ items.__class__ }}", "{{ items.append(2) }}", "{{ range(10**9)|length }}"])
def test_jinja_can_neither_look_inside_python_nor_change_its_variables(text):
    items = [1]
    with pytest.raises(UsageError, match=r"unsafe|too big"):
        content(text, "jinja", items=items)
    assert items == [1]


@pytest.mark.parametrize("value", ["cat", "chat[0].media[0]", "order"])
def test_jinja_reads_no_file_through_the_class_of_a_value(value, tmp_path):
    (path := tmp_path / "private.png").write_text('{"day": "2027-01-01"}')
    text = f"{{{{ {value}.{'parse_file' if value == 'order' else 'from_path'}(path) }}}}"
    with pytest.raises(UsageError, match="not safely callable"):
        content(text, "jinja", path=str(path), cat=CAT, chat=[Message.user(CAT)], order=Order(day="2027-03-01"))


@pytest.mark.parametrize(
    "text",
    ["{{ 'See ' ~ x.cat }}", "{% for c in x['all'] %}{{ 'See ' ~ c if c == x.cat }}{% endfor %}"],
)
def test_jinja_splices_media_that_it_finds_inside_a_value(text):
    assert content(text, "jinja", x={"cat": CAT, "all": [DOG, CAT]}) == ["See ", CAT]


def test_in_jinja_an_inline_if_needs_no_else():
    assert content("cat{{ 's' if n > 1 }}", "jinja", n=1) == content("cat", "jinja")


@pytest.mark.parametrize("printed", ["x", "[x.all]", "chat", "chat[0]", "x|map('upper')", "[x.absent]"])
def test_jinja_prints_no_repr_in_place_of_media_messages_or_items(printed):
    with pytest.raises(UsageError, match=r"it prints|absent"):
        content(f"{{{{ {printed} }}}}", "jinja", x={"all": [CAT]}, chat=CHAT)


@pytest.mark.parametrize("line", ["{{ a b }}", "{% endfor %}", "{{ a|nonsense }}", "{% include 'other.txt' %}"])
def test_a_jinja_mistake_is_reported_at_construction_with_its_line(line):
    with pytest.raises(UsageError, match=r"Part 2 of the template has a mistake in line 3: \w"):
        PromptTemplate("Fine", f"One\nTwo\n{line}", syntax="jinja")


def test_without_jinja_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jinja2", None)
    with pytest.raises(UsageError, match=r"bide\[jinja\]"):
        PromptTemplate("Hi", syntax="jinja")


def test_braces_do_not_load_jinja():
    script = "import sys, bide.templates as t; t.PromptTemplate('{a}').format(a=1); sys.exit('jinja2' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: PromptTemplate(),
        lambda: PromptTemplate(["Hi"]),
        lambda: PromptTemplate(CAT),
        lambda: PromptTemplate("Hi", syntax="jinja2"),
        lambda: PromptTemplate("{a}").format("a"),
    ],
)
def test_misuse_is_refused(mistake):
    with pytest.raises(UsageError):
        mistake()
