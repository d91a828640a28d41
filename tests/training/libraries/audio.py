"""Waveforms and frames of unequal lengths, as torchaudio's tutorials batch them."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from tests.training.libraries.trial import CLASSES, Module, Trial, batches, reads, through

COMMANDS = ["down", "left", "up"]


def command(index, shift):
    """A waveform, its rate, its word, its speaker and its number, as in Speech Commands."""
    return torch.randn(1, 128) + shift, 16000, COMMANDS[index % CLASSES], f"speaker{index}", index


def collate_commands(rows):
    waves, words = [], []
    for wave, _, word, *_ in rows:
        waves.append(wave.t())
        words.append(torch.tensor(COMMANDS.index(word)))
    return pad_sequence(waves, batch_first=True).permute(0, 2, 1), torch.stack(words)


class M5(Module):
    """Its output has the shape (n, 1, classes), and the step squeezes it."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(1, 8, 16, 4), nn.BatchNorm1d(8), nn.ReLU())
        self.fc1 = nn.Linear(8, CLASSES)

    def forward(self, x):
        x = self.body(x)
        return F.log_softmax(self.fc1(F.avg_pool1d(x, x.shape[-1]).permute(0, 2, 1)), dim=2)

    def training_step(self, batch, batch_idx):
        return F.nll_loss(self(batch[0]).squeeze(), batch[1])


def squeezed(module, batch):
    return [each.squeeze(1) if each.ndim == 3 else each for each in reads("fc1")(module, batch)]


class Spectral(Module):
    """Masks a band of the spectrogram, and looks the labels' names up in the step."""

    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(32), persistent=False)
        self.body = nn.Sequential(nn.BatchNorm2d(1), nn.Conv2d(1, 8, 3), nn.ReLU())
        self.head = nn.Linear(8, CLASSES)

    def forward(self, wave):
        with torch.no_grad():
            power = torch.stft(wave[:, 0], 32, window=self.window, return_complex=True).abs()
            power = power.log1p()
        if self.training:
            start = int(torch.randint(12, ()))
            power[:, start : start + 4] = 0
        return self.head(self.body(power[:, None]).mean((2, 3)))

    def training_step(self, batch, batch_idx):
        wave, _, words, *_ = batch
        y = torch.tensor([COMMANDS.index(word) for word in words], device=self.device)
        return F.cross_entropy(self(wave), y)


def by_name(module, batch):
    labels = torch.tensor([COMMANDS.index(word) for word in batch[2]])
    return *through(module.head, module, batch[0]), labels


def frames(index, shift):
    return torch.randn(4 + index % 5 + shift, 6) + shift, index % CLASSES


def collate_frames(rows):
    sequences, labels = zip(*sorted(rows, key=lambda row: -len(row[0])), strict=True)
    lengths = torch.tensor([len(each) for each in sequences])
    return pad_sequence(sequences, batch_first=True), lengths, torch.as_tensor(labels)


class Packed(Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 5, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(10, CLASSES))

    def forward(self, x, lengths):
        _, (hidden, _) = self.lstm(pack_padded_sequence(x, lengths.cpu(), batch_first=True))
        return self.head(torch.cat([hidden[-2], hidden[-1]], 1))

    def training_step(self, batch, batch_idx):
        x, lengths, y = batch
        return F.cross_entropy(self(x, lengths), y)


def last_states(module, batch):
    return *through(module.head[1], module, *batch[:2]), batch[2]


def phones(index, shift):
    x, _ = frames(index, shift)
    return x, torch.randint(CLASSES, (len(x),))


def collate_phones(rows):
    sequences, labels = zip(*rows, strict=True)
    lengths = torch.tensor([len(each) for each in sequences])
    return pad_sequence(sequences, True), lengths, pad_sequence(labels, True, -1)


class Phones(Packed):
    """A class for each frame. Only the lengths tell what is padding."""

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return self.head(pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])

    def training_step(self, batch, batch_idx):
        x, lengths, y = batch
        return F.cross_entropy(self(x, lengths).transpose(1, 2), y, ignore_index=-1)


def real_frames(module, batch):
    return [each[batch[2] >= 0] for each in last_states(module, batch)]


def collated(collate):
    return {"loader": partial(batches, collate_fn=collate), "bare": True}


TRIALS = {
    "m5": Trial(M5, command, squeezed, (2, 3, 4), **collated(collate_commands)),
    "spectrogram": Trial(Spectral, command, by_name, (2, 3, 4)),
    "packed lstm": Trial(Packed, frames, last_states, **collated(collate_frames)),
    "frame tagger": Trial(Phones, phones, real_frames, **collated(collate_phones)),
}
