"""Results as a Markdown table."""

from typing import Any


def format_table(results: dict[str, dict[str, Any]], columns: dict[str, tuple[str, str]]) -> str:
    """Format one row per item of `results`. `columns` maps each metric to its heading and its format specifier."""
    keys = [key for key in columns if any(key in row for row in results.values())]
    lines = [["", *(columns[key][0] for key in keys)], ["---", *["--:"] * len(keys)]]
    for name, row in results.items():
        lines.append([name, *(format(row[key], columns[key][1]) if key in row else "" for key in keys)])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
