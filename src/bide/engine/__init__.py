"""The journal, and the steps, state and pauses that are replayed from it. It knows no model, tool or agent."""
