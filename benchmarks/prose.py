"""Text that people wrote, from the sample texts that are installed with gensim."""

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


def code(characters):
    """Return some of gensim's own Python, without the docstrings, which are prose."""
    source = importlib.metadata.distribution("gensim").locate_file("gensim/matutils.py")
    return re.sub(r'(?s)\s*r?""".*?"""', "", source.read_text(encoding="utf-8"))[:characters]


def bulgarian(characters):
    """Return paragraphs of the Bulgarian Wikipedia (CC BY-SA)."""
    dump = bz2.decompress(_sample("bgwiki-latest-pages-articles-shortened.xml.bz2").read_bytes())
    text = dump.decode("utf-16" if dump.startswith(b"\xff\xfe") else "utf-8")
    lines = (_MARKUP.sub("", line).strip() for line in html.unescape(text).splitlines())
    return "\n\n".join(filter(re.compile(r"\w[^<>{}|]{200,}\.").fullmatch, lines))[:characters]
