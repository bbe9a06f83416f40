from commands.conftest import chat_model, minitrain, tiny, workspace  # noqa: F401
