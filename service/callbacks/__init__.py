"""The operator's functions that guests may call: helpers, the language model and skills."""
