"""The adapter for transformers' models. Only a program that has imported transformers loads it."""

from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...integrations.transformers import NAME, register

if NAME not in ALL_ATTENTION_FUNCTIONS:  # on import, which is all that unpickling a model does
    register()
