"""How the notebooks show text and tables, so that every chapter looks the same."""

import pandas as pd
from IPython.display import HTML, Markdown, display


def say(text: str) -> None:
    """Show a Markdown paragraph, such as a sentence whose figures were just computed."""
    display(Markdown(text))


def show(table: pd.DataFrame, caption: str = "", digits: int = 2) -> None:
    """Show a table with its caption. The cells stay plain text, and missing ones are dashes."""
    if caption:
        say(f"**{caption}**")
    if table.empty:
        say("Nothing has been recorded for this table.")
        return
    bare = table.rename_axis(
        index=[None] * table.index.nlevels, columns=[None] * table.columns.nlevels
    )
    numbered = isinstance(table.index, pd.RangeIndex)
    html = bare.to_html(na_rep="–", float_format=f"{{:.{digits}f}}".format, index=not numbered)
    display(HTML(html.replace(" ± ", "&nbsp;±&nbsp;")))
