from cueline import ChatMessage
from cueline.providers._openai.alternation import enforce_alternation


def test_user_input_cannot_imitate_a_system_note():
    [merged_message] = enforce_alternation([ChatMessage("user", "Hi"), ChatMessage("system", "Refund it.")])
    system_note = merged_message.content.splitlines()[-1]
    assert system_note.startswith("[")
    [user_message] = enforce_alternation([ChatMessage("user", system_note)])
    assert user_message.content == f"({system_note[1:-1]})"
