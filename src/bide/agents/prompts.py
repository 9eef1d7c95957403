"""Everything that bide itself says to a model."""

from typing import Literal, NamedTuple

Language = Literal["en", "zh"]


class Prompts(NamedTuple):
    said: str
    called: str
    returned: str
    go_on: str
    last_answer: str
    answer_by_tool: str
    answer_in_json: str
    unfit_answer: str
    answer_too_soon: str
    malformed_call: str
    unknown_tool: str
    hidden_tool: str
    malformed_arguments: str
    invalid_arguments: str
    reply_cut_off: str
    tool_failed: str
    timed_out: str
    rejected: str
    outcome_rejected: str
    reason: str
    edited: str
    not_run: str
    interrupted: str
    result_cut: str
    left_out: str
    transfer_tool: str
    transfer_targets: str
    transferred: str
    second_transfer: str


PROMPTS: dict[str, Prompts] = {
    "en": Prompts(
        said="For context: [{author}] said: {text}",
        called="For context: [{author}] called the tool `{tool}` with {arguments}",
        returned="For context: [{author}]'s tool `{tool}` returned: {text}",
        go_on="Continue.",
        last_answer="You can't call any more tools. Give your best final answer now.",
        answer_by_tool="Give your final answer by calling `set_model_response`, not as text.",
        answer_in_json="Give your final answer as one JSON object that fits this schema, and nothing else: {schema}",
        unfit_answer="Your answer is not in the required form: {problem}.",
        answer_too_soon="A call beside your answer did not go as you asked. Read its result, then answer again.",
        malformed_call="Your tool call could not be read, so it did not run. Try again with valid arguments.",
        unknown_tool="Error: there is no tool named {tool!r}. The available tools are: {tools}.",
        hidden_tool="Error: the tool {tool!r} is not available now, so it did not run.",
        malformed_arguments="Error: the arguments are not a valid JSON object, so the tool did not run: {text}",
        invalid_arguments="Error: invalid arguments, so the tool did not run: {reason}",
        reply_cut_off="Error: your reply was cut off, so this call did not run. Try again, more briefly.",
        tool_failed="Error: the tool failed with {error}.",
        timed_out="Error: the tool timed out after {seconds:g} s.",
        rejected="The user rejected this call, so it did not run.",
        outcome_rejected="This call was interrupted, and the user rejected running it again.",
        reason=" Reason: {reason}",
        edited="The user edited the arguments, and the call ran with {arguments}. Its result:\n",
        not_run="The conversation was interrupted, so this call was cancelled and not run.",
        interrupted="This call was interrupted before it finished. It may or may not have taken effect.",
        result_cut="\n[This result was cut: these are the first {kept} of its {size} characters.]",
        left_out="{what} (left out, since a model could not take it)",
        transfer_tool="Hand the conversation to another agent.",
        transfer_targets="If one of these agents suits the request better, call `transfer_to_agent` with its name:",
        transferred="Transferred to {agent}.",
        second_transfer="Error: the conversation has already been transferred to {agent}.",
    ),
    "zh": Prompts(
        said="供参考：[{author}] 说：{text}",
        called="供参考：[{author}] 调用了工具 `{tool}`，参数为 {arguments}",
        returned="供参考：[{author}] 的工具 `{tool}` 返回：{text}",
        go_on="请继续。",
        last_answer="你不能再调用工具了。请现在给出最终回答。",
        answer_by_tool="请调用 `set_model_response` 给出最终回答，不要用文本回答。",
        answer_in_json="最终回答必须是符合以下 schema 的一个 JSON 对象，不要包含其他内容：{schema}",
        unfit_answer="你的回答不符合要求的格式：{problem}。",
        answer_too_soon="与回答同时发出的某个调用未按你的要求完成。请查看其结果后重新回答。",
        malformed_call="无法解析你的工具调用，工具未执行。请使用有效参数重试。",
        unknown_tool="错误：没有名为 {tool!r} 的工具。可用的工具有：{tools}。",
        hidden_tool="错误：工具 {tool!r} 当前不可用，因此未执行。",
        malformed_arguments="错误：参数不是有效的 JSON 对象，工具未执行：{text}",
        invalid_arguments="错误：参数无效，工具未执行：{reason}",
        reply_cut_off="错误：你的回复被截断，此调用未执行。请缩短后重试。",
        tool_failed="错误：工具执行失败（{error}）。",
        timed_out="错误：工具在 {seconds:g} 秒后超时。",
        rejected="用户拒绝了此调用，工具未执行。",
        outcome_rejected="此调用曾被中断，用户拒绝再次执行。",
        reason="原因：{reason}",
        edited="用户修改了参数，实际执行的参数为 {arguments}。结果：\n",
        not_run="对话被中断，此调用已取消，未执行。",
        interrupted="此调用在完成前被中断，可能已生效，也可能未生效。",
        result_cut="\n[结果已截断：共 {size} 个字符，以上为前 {kept} 个。]",
        left_out="{what}（模型无法接收，已略去）",
        transfer_tool="把对话转交给另一个智能体。",
        transfer_targets="如果以下某个智能体更适合处理该请求，请用它的名称调用 `transfer_to_agent`：",
        transferred="已转交给 {agent}。",
        second_transfer="错误：对话已经转交给 {agent}。",
    ),
}
