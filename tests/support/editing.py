"""Changing a file's fields and signing it again, so that a check past the checksums is reached."""

import struct
from pathlib import Path

from support.spec_reader import FORM, HEADER, RECORD, SpecFile, digest, split_index, up

_PAGE = 4096
_INDEX_AT, _INDEX_CHECKSUM, _HEADER_CHECKSUM = 256, slice(144, 160), slice(240, 256)


def resign(data):
    """Return the bytes with right checksums for whatever header and index they now hold."""
    data = bytearray(data)
    (index_size,) = struct.unpack_from("<Q", data, 80)
    data[_INDEX_CHECKSUM] = digest(data[_INDEX_AT : _INDEX_AT + index_size])
    data[_HEADER_CHECKSUM] = digest(data[: _HEADER_CHECKSUM.start])
    return bytes(data)


class Editor:
    """Edits a sound file's bytes. Fields are named as in spec_reader, and records by their names.

    Editor(data).set_record("w", offset=64).set_form("w", shape=(2, 3)).write(path)
    """

    def __init__(self, data):
        self.header, self._records, self._forms, self._digests, self._names = split_index(data)
        self._numbers = {entry.name: n for n, entry in enumerate(SpecFile(data).entries)}
        self._data = bytearray(data)

    def number(self, name):
        return self._numbers[name]

    def record(self, name):
        return self._records[self.number(name)]

    def set_header(self, **fields):
        self.header = self.header._replace(**fields)
        return self

    def set_record(self, name, **fields):
        self._records[self.number(name)] = self.record(name)._replace(**fields)
        return self

    def set_form(self, name, **fields):
        """Change a record's form, for all that share it. A shape brings its rank by default."""
        if (shape := fields.get("shape")) is not None:
            fields = {"rank": len(shape), **fields, "shape": struct.pack(f"<{len(shape)}Q", *shape)}
        number = self.record(name).form
        self._forms[number] = self._forms[number]._replace(**fields)
        return self

    def tie(self, name, owner):
        """Point a record at another's bytes. The later records' digests are not renumbered."""
        fields = ("offset", "size", "form", "first_piece", "multiplier", "activation_multiplier")
        shared = {field: getattr(self.record(owner), field) for field in fields}
        return self.set_record(name, owner=self.number(owner), **shared)

    def add_form(self, like, **fields):
        """Add a form that no record uses."""
        self._forms.append(self._forms[self.record(like).form]._replace(**fields))
        return self.set_header(form_count=len(self._forms))._grow_index(FORM.size)

    def add_digest(self):
        self._digests.append(bytes(16))
        return self.set_header(piece_count=len(self._digests))._grow_index(16)

    def rename(self, name, encoded):
        start = self.record(name).name_offset
        end = self._names.index(0, start)
        growth = len(encoded) - (end - start)
        self._names = self._names[:start] + encoded + self._names[end:]
        for number in range(self.number(name) + 1, len(self._records)):
            record = self._records[number]
            self._records[number] = record._replace(name_offset=record.name_offset + growth)
        return self.set_header(names_size=len(self._names))._grow_index(growth)

    def set_metadata(self, text):
        """Replace metadata of one piece, at the file's end and with a form of its own."""
        record = self.record("metadata")
        self._data[record.offset :] = text
        self._digests[record.first_piece] = digest(text)
        self.set_record("metadata", size=len(text)).set_form("metadata", shape=(len(text),))
        return self.set_header(file_size=len(self._data))

    def with_its_content_id(self):
        return self.set_header(content_id=SpecFile(self.tobytes()).content_id())

    def _grow_index(self, growth):
        """Move the data by whole pages, which keeps it aligned."""
        end, shift = _INDEX_AT + self.header.index_size, up(max(growth, 0), _PAGE)
        self._data[:end] = bytes(end + shift)
        self._records = [record._replace(offset=record.offset + shift) for record in self._records]
        return self.set_header(
            index_size=self.header.index_size + growth, file_size=self.header.file_size + shift
        )

    def tobytes(self):
        front = b"".join(
            [
                HEADER.pack(*self.header),
                *(RECORD.pack(*record) for record in self._records),
                *(FORM.pack(*form) for form in self._forms),
                *self._digests,
                self._names,
            ]
        )
        return resign(front + self._data[len(front) :])

    def write(self, path):
        Path(path).write_bytes(self.tobytes())
        return path
