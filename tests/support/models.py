"""A script that stands in for an agent's language model."""

from smolagents import ChatMessage, Model


class Scripted(Model):
    """Writes each of `steps` in turn. `seen` has what it was told after each."""

    def __init__(self, *steps):
        super().__init__(model_id="scripted")
        self.steps, self.seen = list(steps), []

    def generate(self, messages, **_):
        roles = [message.role for message in messages]
        if "assistant" in roles:
            told = [m for m in messages[-roles[::-1].index("assistant") :] if m.role != "tool-call"]
            self.seen.append("\n".join(part.get("text", "") for m in told for part in m.content))
        return ChatMessage(role="assistant", content=f"<code>\n{self.steps.pop(0)}\n</code>")
