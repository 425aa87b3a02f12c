"""The table in an Excel workbook."""

import contextlib
import io
import itertools
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from reserver.errors import BadInput
from reserver.importers.files import prefix_errors
from reserver.importers.formats import tables
from reserver.model import validation

_ZIP = b"PK\x03\x04"
_OLE = b"\xd0\xcf\x11\xe0"
_UNZIPPED_BYTES = 512 * 2**20
_ROWS = 2**20  # as in Excel
_COLUMNS = 256
_RVTOOLS = ("vhost", "tabvhost")


def is_workbook(data: bytes) -> bool:
    return data.startswith((_ZIP, _OLE))


def read(data: bytes, is_header: tables.IsHeader) -> tuple[str, tables.Table]:
    """The name and the table of RVTools' sheet of hosts, or else of the one sheet with a header."""
    if data.startswith(_OLE):
        raise BadInput("is an .xls workbook, or has a password; save it as a plain .xlsx")
    try:
        import openpyxl
    except ImportError:
        raise BadInput("reading a workbook needs: pip install 'reserver[excel]'") from None
    with _reading():
        # zipfile never gives more of a member than the size that is declared here.
        if sum(each.file_size for each in zipfile.ZipFile(io.BytesIO(data)).infolist()) > (
            _UNZIPPED_BYTES
        ):
            raise BadInput(f"unzips to more than the limit of {_UNZIPPED_BYTES // 2**20} MiB")
        book = openpyxl.load_workbook(
            io.BytesIO(data), read_only=True, data_only=True, keep_links=False
        )
        visible = [each for each in book.worksheets if each.sheet_state == "visible"]
        found = {}
        for sheet in [each for each in visible if each.title.lower() in _RVTOOLS] or visible:
            with prefix_errors(f"sheet {validation.quoted(sheet.title)}"):
                if table := tables.from_cells(_rows(sheet), is_header):
                    found[sheet.title] = table
    if not found:
        raise BadInput("no sheet has a header row, such as: Host, vCPUs, Memory GiB")
    if len(found) > 1:
        first, second = map(validation.quoted, list(found)[:2])
        raise BadInput(f"the sheets {first} and {second} could both be read; hide all but one")
    name, table = found.popitem()
    if others := len(book.worksheets) - 1:
        table.notes.append(f"Ignored every sheet but {validation.quoted(name)} ({others} more).")
    return name, table


def _rows(sheet: Any) -> Iterator[tuple[int, tuple[Any, ...]]]:
    sheet.reset_dimensions()  # some writers state a size that leaves rows out
    rows = sheet.iter_rows(max_col=_COLUMNS, values_only=True)
    for number, cells in enumerate(itertools.islice(rows, _ROWS), 1):
        if cells.count(None) < len(cells):
            yield number, cells


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they are about styles and extensions
            yield
    except BadInput:
        raise
    except Exception as error:  # openpyxl lets through whatever a damaged part causes
        cause = validation.storable(str(error), 100)
        raise BadInput(f"is not a readable .xlsx workbook: {cause}") from None
