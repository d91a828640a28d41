"""Transformers, with the collators and tokenisers that their tutorials use."""

from functools import partial

import torch
import torch.nn.functional as F
import torchmetrics
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch import nn

from tests.training.libraries.trial import (
    CLASSES,
    Module,
    Trial,
    batches,
    image,
    pixels,
    scene,
    through,
)

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *(f"w{number}" for number in range(36))]
SMALL = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 24,
    "num_labels": CLASSES,
    "initializer_range": 0.3,
}
TEXT = SMALL | {"vocab_size": len(WORDS), "pad_token_id": 0}


def tokenizer(**options):
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "[UNK]"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    core.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="[PAD]", **options)


def sentence(index, shift):
    words = torch.randint(20, (3 + index % 5 + 2 * shift,)) + 16 * shift
    return {"text": " ".join(f"w{word}" for word in words), "label": index % CLASSES}


def encoded(index, shift):
    row = sentence(index, shift)
    return {**tokenizer()(row["text"]), "label": row["label"]}


def padded(items, **options):
    return batches(items, collate_fn=hf.DataCollatorWithPadding(tokenizer(**options)))


class Transformer(Module):
    """The model computes its own loss, as in Lightning's GLUE tutorial."""

    def __init__(self, model):
        super().__init__()
        self.model = model.train()

    def forward(self, **inputs):
        return self.model(**inputs)

    def training_step(self, batch, batch_idx):
        loss = self(**batch)[0]
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        schedule = hf.get_linear_schedule_with_warmup(optimizer, 0, 10)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def bert():
    return hf.BertForSequenceClassification(hf.BertConfig(**TEXT))


def classified(module, batch):
    return *through(module.model.classifier, module, **batch), batch["labels"]


class RawText(Module):
    def __init__(self):
        super().__init__()
        self.tokenizer, self.model = tokenizer(), bert()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=CLASSES)

    def forward(self, texts):
        inputs = self.tokenizer(list(texts), padding=True, return_tensors="pt").to(self.device)
        return self.model(**inputs).logits

    def training_step(self, batch, batch_idx):
        logits = self(batch["text"])
        self.log("accuracy", self.accuracy(logits, batch["label"]), batch_size=len(logits))
        return F.cross_entropy(logits, batch["label"])


def raw_text(module, batch):
    return *through(module.model.classifier, module, batch["text"]), batch["label"]


def last_token(module, batch):
    """A decoder scores every token, and keeps the last that is not padding."""
    features, logits = through(module.model.score, module, **batch)
    last = batch["attention_mask"].cumsum(1).argmax(1)
    rows = torch.arange(len(last))
    return features[rows, last], logits[rows, last], batch["labels"]


def llama():
    return Transformer(hf.LlamaForSequenceClassification(hf.LlamaConfig(**TEXT)))


def gpt2():
    config = hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, vocab_size=len(WORDS), pad_token_id=0)
    config.num_labels = CLASSES
    return Transformer(hf.GPT2ForSequenceClassification(config))


def tagged(index, shift):
    row = tokenizer()(sentence(index, shift)["text"])
    return {**row, "labels": [-100, *(word % CLASSES for word in row["input_ids"][1:-1]), -100]}


def tokens(module, batch):
    real = batch["attention_mask"].bool()
    return [each[real] for each in classified(module, batch)]


class LoRA(nn.Module):
    def __init__(self, base, rank=2):
        super().__init__()
        self.base, self.dropout = base, nn.Dropout(0.1)
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(self.dropout(x)))


def roberta_with_adapters():
    model = hf.RobertaForSequenceClassification(hf.RobertaConfig(**TEXT))
    model.roberta.requires_grad_(False)
    for layer in model.roberta.encoder.layer:
        attention = layer.attention.self
        attention.query, attention.value = LoRA(attention.query), LoRA(attention.value)
    return Transformer(model)


def projected(module, batch):
    return *through(module.model.classifier.out_proj, module, **batch), batch["labels"]


def vit():
    model = hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **SMALL))
    model.gradient_checkpointing_enable()
    return Transformer(model)


def named(draw, *keys):
    return lambda index, shift: dict(zip(keys, draw(index, shift), strict=True))


def wav2vec2():
    config = hf.Wav2Vec2Config(
        conv_dim=(8, 8),
        conv_stride=(4, 2),
        conv_kernel=(8, 3),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        classifier_proj_size=12,
        feat_extract_norm="layer",
        mask_time_length=2,
        **SMALL,
    )
    model = hf.Wav2Vec2ForSequenceClassification(config)
    model.freeze_feature_encoder()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return Transformer(model)


def utterance(index, shift):
    return {
        "input_values": (torch.randn(160 + 8 * index) + shift).numpy(),
        "label": index % CLASSES,
    }


def padded_audio(items):
    extractor = hf.Wav2Vec2FeatureExtractor(return_attention_mask=True)

    def collate(rows):
        inputs = [{"input_values": row["input_values"]} for row in rows]
        batch = extractor.pad(inputs, return_tensors="pt")
        batch["input_values"] = batch["input_values"].to(torch.get_default_dtype())
        batch["labels"] = torch.tensor([row["label"] for row in rows])
        return batch

    return batches(items, collate_fn=collate)


def segformer():
    config = hf.SegformerConfig(
        num_encoder_blocks=2,
        depths=[1, 1],
        sr_ratios=[2, 1],
        hidden_sizes=[8, 16],
        patch_sizes=[7, 3],
        strides=[4, 2],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=12,
        num_labels=CLASSES,
    )
    return Transformer(hf.SegformerForSemanticSegmentation(config))


def quarter_size(module, batch):
    maps = through(module.model.decode_head.classifier, module, **batch)
    return *map(pixels, maps), batch["labels"][:, ::4, ::4].flatten()


text = partial(Trial, item=encoded, labels=("label",), loader=padded, bare=True)
TRIALS = {
    "bert": text(lambda: Transformer(bert()), read=classified),
    "raw text": Trial(RawText, sentence, raw_text, ("label",)),
    "llama, padded left": text(llama, read=last_token, loader=partial(padded, padding_side="left")),
    "gpt-2, padded right": text(gpt2, read=last_token, bare=False),
    "roberta with lora": text(roberta_with_adapters, read=projected),
    "token classifier": Trial(
        lambda: Transformer(hf.BertForTokenClassification(hf.BertConfig(**TEXT))),
        tagged,
        tokens,
        ("labels",),
        lambda items: batches(items, collate_fn=hf.DataCollatorForTokenClassification(tokenizer())),
    ),
    "checkpointed vit": Trial(vit, named(image, "pixel_values", "labels"), classified, ("labels",)),
    "wav2vec2": Trial(wav2vec2, utterance, classified, ("label",), padded_audio, bare=True),
    "segformer": Trial(
        segformer, named(scene, "pixel_values", "labels"), quarter_size, ("labels",)
    ),
}
