"""Draw the README's table of ratios as docs/speed.svg: `python -m benchmarks.chart`."""

from __future__ import annotations

import math
import re
from html import escape

from benchmarks.model import PROJECT

WIDTH, ROW, LABELS, DOUBLING = 860, 26, 440, 90  # pixels
FASTER, SLOWER = "#1f77b4", "#d1651a"


def draw(readme: str) -> str:
    """Bars grow from 1x on a logarithmic scale, so that a loss shows as plainly as a gain."""
    rows = re.findall(r"^\| (.+) \| (.+) \| ([\d.]+)x \|$", readme.replace("`", ""), re.M)
    height, even = ROW * (len(rows) + 2), LABELS + DOUBLING
    parts = [f'<rect width="{WIDTH}" height="{height}" fill="white"/>']
    for power in range(-1, 4):
        x, colour = even + power * DOUBLING, "#ddd" if power else "#333"
        parts.append(f'<path d="M{x} {ROW // 2}V{height - ROW}" stroke="{colour}"/>')
        parts.append(f'<text x="{x}" y="{height - 9}" text-anchor="middle">{2.0**power:g}x</text>')
    for number, (job, peer, ratio) in enumerate(rows, 1):
        y, length = ROW * number, DOUBLING * math.log2(float(ratio))
        label = f'{escape(job)} <tspan fill="#666">vs {escape(peer)}</tspan>'
        parts += [
            f'<text x="10" y="{y + 9}">{label}</text>',
            f'<rect x="{even + min(length, 0):.1f}" y="{y - 4}" width="{abs(length):.1f}" '
            f'height="17" fill="{FASTER if length > 0 else SLOWER}"/>',
            f'<text x="{even + max(length, 0) + 5:.1f}" y="{y + 9}">{ratio}x</text>',
        ]
    head = f'xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}"'
    return "\n".join([f'<svg {head} font-family="sans-serif" font-size="13">', *parts, "</svg>\n"])


if __name__ == "__main__":
    (PROJECT / "docs/speed.svg").write_text(draw((PROJECT / "README.md").read_text()))
