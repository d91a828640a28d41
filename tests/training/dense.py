"""A small segmenter and a small tagger, with their batches."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.training.kit import class_term, domains

_XS, _, _XT = domains((2, 4, 4), n=2, m=2)
DENSE = _XS, (_XS[:, 0] > 0).long() + (_XS[:, 1] > 0.5), _XT


def segmenter(outputs=3, convolution=nn.Conv2d, stride=1):
    torch.manual_seed(0)
    layers = convolution(2, 4, 3, stride, 1), nn.Tanh(), convolution(4, outputs, 1)
    return nn.Sequential(*layers).double()


def rows(maps):
    return maps.movedim(1, -1).flatten(0, -2)


def texts(count, length, padding=0, left=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    mask = torch.arange(length) < torch.randint(2, length + 1, (count, 1), generator=generator)
    ids = torch.randint(1, 20, (count, length), generator=generator) * mask
    batch = {"input_ids": ids, "attention_mask": mask.long()}
    batch = {name: F.pad(value, (0, padding)) for name, value in batch.items()}
    return {name: value.flip(1) if left else value for name, value in batch.items()}


def transformer(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 20}
    config = kind.config_class(intermediate_size=8, num_labels=3, pad_token_id=0, **sizes)
    config.initializer_range = 0.5
    config.hidden_dropout_prob = config.attention_probs_dropout_prob = 0.0
    return kind(config).double()


def by_keywords(module, batch):
    return module.net(**batch).loss


def tagged(batch):
    return batch | {"labels": (batch["input_ids"] % 3).where(batch["attention_mask"] > 0, -100)}


def tagger_by_hand(net, sources, targets):
    def tokens(batches):
        return torch.cat([net.bert(**b)[0][b["attention_mask"] > 0] for b in batches])

    labels = torch.cat([tagged(b)["labels"][b["attention_mask"] > 0] for b in sources])
    own = sum(net(**tagged(batch)).loss for batch in sources) / len(sources)
    return own + class_term(
        tokens(sources), labels, tokens(targets), net.classifier(tokens(targets))
    )
