"""A transformers model whose training calls compute a loss without logits."""

from typing import Any

import torch
from torch import nn

from ...nn.adoption import change_class, check_forward
from ...recognition.verdicts import Unsuitable
from .. import linears
from ..embeddings import adding_rows
from ..logits import Deferred, Head


def check_own_code(model: nn.Module) -> None:
    """Other code may hand its logits to an autograd function, which no stand-in gets through."""
    check_forward(model)
    if not type(model).forward.__module__.startswith("transformers."):
        raise Unsuitable("its forward is not transformers' own, so it makes its logits")


class LanguageModel(nn.Module):
    """Its head defers the logits of a training call with labels."""

    keeps_signature = True

    def set_output_embeddings(self, head: nn.Module) -> None:
        """Resizing the vocabulary makes a new one."""
        if type(head) is nn.Linear and linears.is_bare(head):
            change_class(head, Head)
        super().set_output_embeddings(head)  # type: ignore[misc]

    def forward(self: Any, *args: Any, **keywords: Any) -> Any:
        head, is_training = self.get_output_embeddings(), self.training and torch.is_grad_enabled()
        has_loss = is_training and keywords.get("labels") is not None
        has_loss = has_loss and "_loss_function" not in self.__dict__  # which is the user's code
        if not (has_loss and isinstance(head, Head) and linears.is_bare(head)):
            return super().forward(*args, **keywords)
        head.defers = True
        try:
            with adding_rows(self, head, keywords["labels"]):
                outputs = super().forward(*args, **keywords)
        finally:
            head.defers = False
        if isinstance(outputs, tuple):
            return tuple([x.for_caller() if isinstance(x, Deferred) else x for x in outputs])
        for name, value in list(outputs.items()):
            if isinstance(value, Deferred):
                outputs[name] = value.for_caller()
        return outputs
