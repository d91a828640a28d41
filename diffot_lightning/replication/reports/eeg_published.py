"""The paper's EEG accuracies, quoted, in percent. Keys are (task, protocol), then the method."""

_BINARY = ("CSP-LDA", "RA-MDRM", "EA-CSP-LDA", "MEKT-R", "METL")
_PAIRS = (*_BINARY, "OT", "OT-reg", "Diffusion-OT")
_POOLED = (*_BINARY, "WBT", "Diffusion-WBT")
_FOUR = ("CORAL", "SA", "TCA", "OT", "OT-reg", "Diffusion-OT")


def _named(names: tuple[str, ...], *figures: float) -> dict[str, float]:
    return dict(zip(names, figures, strict=True))


#: Tables 3a and 3b, and the averages of Tables 14 and 15.
MEANS = {
    ("mi1", "cross-subject"): _named(
        _PAIRS, 57.23, 64.98, 66.85, 70.99, 71.81, 63.83, 67.17, 72.24
    ),
    ("mi2", "cross-subject"): _named(_PAIRS, 58.7, 66.6, 65.0, 68.73, 69.06, 64.59, 67.26, 70.41),
    ("mi1", "leave-one-out"): _named(_POOLED, 59.71, 69.21, 79.79, 83.42, 83.14, 85.21, 87.29),
    ("mi2", "leave-one-out"): _named(_POOLED, 67.75, 70.91, 73.53, 76.31, 76.0, 74.31, 77.24),
    ("mi2-four-class", "cross-session"): _named(_FOUR, 67.03, 68.44, 56.52, 67.77, 69.56, 70.89),
    ("mi2-four-class", "cross-subject"): _named(_FOUR, 38.31, 41.19, 40.28, 41.06, 44.63, 47.1),
}

#: Tables 9 to 12, 14 and 15: one figure for each target subject.
BY_SUBJECT: dict[tuple[str, str], dict[str, tuple[float, ...]]] = {
    ("mi1", "cross-subject"): {
        "MEKT-R": (71.58, 65.58, 64.25, 65.58, 83.33, 64.67, 81.92),
        "Diffusion-OT": (70.92, 63.5, 63.25, 69.75, 86.33, 72.67, 79.25),
    },
    ("mi2", "cross-subject"): {
        "MEKT-R": (74.57, 50.69, 84.55, 64.06, 53.39, 64.06, 59.38, 86.55, 74.31),
        "Diffusion-OT": (75.52, 53.39, 83.94, 67.27, 57.55, 65.02, 63.8, 91.06, 76.13),
    },
    ("mi1", "leave-one-out"): {
        "MEKT-R": (86.5, 69.5, 73.5, 89.0, 94.0, 89.5, 91.5),
        "Diffusion-WBT": (90.0, 78.0, 75.0, 92.0, 96.0, 87.0, 93.0),
    },
    ("mi2", "leave-one-out"): {
        "MEKT-R": (93.06, 49.31, 95.83, 73.61, 56.25, 70.83, 70.14, 94.44, 83.33),
        "Diffusion-WBT": (91.67, 51.39, 97.92, 75.0, 61.81, 70.14, 68.06, 96.53, 82.64),
    },
    ("mi2-four-class", "cross-session"): {
        "CORAL": (82.29, 50.35, 87.67, 57.47, 41.32, 47.4, 80.9, 82.99, 72.92),
        "SA": (83.68, 51.91, 87.85, 59.9, 41.67, 50.87, 81.42, 83.85, 74.83),
        "TCA": (71.01, 44.27, 78.13, 37.5, 28.47, 36.81, 64.58, 77.78, 70.14),
        "OT": (84.03, 56.08, 85.94, 58.51, 46.7, 52.95, 81.08, 76.39, 68.23),
        "OT-reg": (85.24, 57.99, 84.55, 57.81, 45.14, 50.69, 81.08, 85.42, 78.13),
        "Diffusion-OT": (84.72, 58.85, 86.46, 60.24, 44.27, 48.61, 84.55, 88.89, 81.42),
    },
    ("mi2-four-class", "cross-subject"): {
        "CORAL": (43.66, 27.19, 47.34, 35.31, 30.96, 33.18, 39.69, 44.67, 42.76),
        "SA": (49.57, 27.82, 53.34, 34.71, 30.57, 32.54, 41.41, 52.07, 48.67),
        "TCA": (51.91, 27.58, 50.59, 32.82, 29.42, 32.08, 40.82, 51.81, 45.5),
        "OT": (49.1, 27.79, 52.89, 37.7, 32.79, 34.13, 44.95, 47.73, 42.45),
        "OT-reg": (54.24, 28.23, 57.7, 38.85, 33.26, 34.09, 48.11, 55.53, 51.68),
        "Diffusion-OT": (57.99, 27.44, 62.08, 39.29, 33.51, 34.42, 52.21, 62.04, 54.94),
    },
}

#: Table 13 keeps these subjects, as sources and as targets.
VALID_SUBJECTS = (1, 3, 7, 8, 9)
TABLE_13 = {
    "cross-session": {
        "CORAL": (82.3, 87.7, 80.9, 83.0, 72.9),
        "SA": (83.7, 87.8, 81.4, 83.9, 74.8),
        "TCA": (71.0, 78.1, 64.6, 77.8, 70.1),
        "OT": (84.0, 85.9, 81.1, 76.4, 68.2),
        "OT-reg": (85.2, 84.5, 81.1, 85.4, 78.1),
        "Diffusion-OT": (84.7, 86.5, 84.5, 88.9, 81.4),
    },
    "cross-subject": {
        "CORAL": (53.1, 58.2, 52.0, 52.5, 53.3),
        "SA": (58.6, 63.2, 53.8, 59.3, 58.2),
        "TCA": (59.1, 61.2, 49.4, 60.7, 52.7),
        "OT": (57.2, 65.4, 59.7, 57.5, 52.7),
        "OT-reg": (63.2, 69.7, 63.8, 66.1, 62.1),
        "Diffusion-OT": (66.7, 75.1, 69.4, 73.4, 65.5),
    },
}
