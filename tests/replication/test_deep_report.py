import pandas as pd

from diffot_lightning.replication.reports.deep import attribution, departures


def test_differences_use_only_the_seeds_that_both_methods_have():
    accuracies = {"diffusion": [90, 80], "euclidean-control": [89, 81], "jumbot": [85]}
    runs = pd.DataFrame(
        {"task": "A-B", "method": method, "seed": seed, "accuracy": accuracy}
        for method, values in accuracies.items()
        for seed, accuracy in enumerate(values)
    )
    table = attribution(runs, "jumbot")
    assert table["Points"].tolist() == ["+5.00", "+4.00", "+0.00 ± 1.41"]
    assert table["Seeds"].tolist() == [1, 1, 2]


def test_departures_list_what_differs():
    paper = {"epochs": 100, "network": "large"}
    assert departures(paper, paper, [1, 2, 3]) == []
    assert departures(paper | {"epochs": 4}, paper, [1]) == [
        "epochs 4 (paper: 100)",
        "1 of 3 seeds",
    ]
