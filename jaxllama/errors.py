"""The exceptions raised for a fault in the user's files or arguments."""


class Error(ValueError):
    """A fault in the user's files or arguments. The message gives the cause and the fix."""


class CheckpointError(Error):
    """A model's files are missing, damaged or of an unsupported kind."""


class TokenizerError(Error):
    """A tokenizer or chat template is missing, damaged or does not fit the model."""


class SettingError(Error):
    """An argument or flag is unknown or out of range."""


class PromptError(Error):
    """A prompt or conversation is malformed or too long."""


class NumericalError(Error):
    """The model gave NaN or infinite logits."""
