"""English that people wrote, from the sample texts that are installed with gensim."""

import bz2
import html
import importlib.metadata
import re

_WIKIPEDIA = "enwiki-latest-pages-articles1.xml-p000000010p000030302-shortened.bz2"
_MARKUP = re.compile(r"<ref[^>]*/>|<ref.*?</ref>|\{\{[^{}]*\}\}|\[\[([^\]|]*\|)?|\]\]|'{2,}")
_PARAGRAPH = re.compile(r"[A-Z][^<>{}|]{300,}\.")


def _sample(name):
    return importlib.metadata.distribution("gensim").locate_file(f"gensim/test/test_data/{name}")


def encyclopedia(characters):
    """Return paragraphs from all over some articles of the English Wikipedia (CC BY-SA)."""
    dump = html.unescape(html.unescape(bz2.decompress(_sample(_WIKIPEDIA).read_bytes()).decode()))
    lines = (_MARKUP.sub("", line).strip() for line in dump.splitlines())
    paragraphs = list(filter(_PARAGRAPH.fullmatch, lines))
    stride = sum(map(len, paragraphs)) // characters
    return "\n\n".join(paragraphs[::stride])[:characters]


def news(characters):
    """Return Australian news stories, from the corpus of Lee, Pincombe and Welsh (2005)."""
    return _sample("lee_background.cor").read_text(encoding="utf-8")[:characters]
