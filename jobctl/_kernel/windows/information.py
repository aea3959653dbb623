"""Reading and writing a job's information classes."""

from __future__ import annotations

import sys
from ctypes import Structure, byref, c_size_t, c_uint32, sizeof

assert sys.platform == "win32"

from typing import TypeVar

from . import _constants as c
from . import _structs as s
from . import api

Info = TypeVar("Info", bound=Structure)

_CLASSES: dict[type[Structure], int] = {
    s.JOBOBJECT_BASIC_ACCOUNTING_INFORMATION: c.JobObjectBasicAccountingInformation,
    s.JOBOBJECT_ASSOCIATE_COMPLETION_PORT: c.JobObjectAssociateCompletionPortInformation,
    s.JOBOBJECT_BASIC_AND_IO_ACCOUNTING_INFORMATION: c.JobObjectBasicAndIoAccountingInformation,
    s.JOBOBJECT_EXTENDED_LIMIT_INFORMATION: c.JobObjectExtendedLimitInformation,
    s.JOBOBJECT_NOTIFICATION_LIMIT_INFORMATION: c.JobObjectNotificationLimitInformation,
    s.JOBOBJECT_CPU_RATE_CONTROL_INFORMATION: c.JobObjectCpuRateControlInformation,
    s.JOBOBJECT_FREEZE_INFORMATION: c.JobObjectFreezeInformation,
    s.JOBOBJECT_MEMORY_USAGE_INFORMATION: c.JobObjectMemoryUsageInformation,
}
_FIRST_SLOTS = 64
_MOST_PROCESSOR_GROUPS = 64
_UNKNOWN_CLASS = (c.ERROR_INVALID_FUNCTION, c.ERROR_NOT_SUPPORTED, c.ERROR_INVALID_PARAMETER)


def query(job: int | None, kind: type[Info]) -> Info:
    """Read one class. ``None`` stands for the innermost job that the caller is in."""
    info = kind()
    api.QueryInformationJobObject(job, _CLASSES[kind], byref(info), sizeof(info), None)
    return info


def query_if_known(job: int | None, kind: type[Info]) -> Info | None:
    """Read a class that a kernel may lack.

    A query carries no values, so "invalid parameter" can only be about the class. From a write it
    could be our own mistake, and is never read as "unsupported".
    """
    try:
        return query(job, kind)
    except OSError as error:
        if error.winerror in _UNKNOWN_CLASS:
            return None
        raise


def write(job: int, info: Structure) -> None:
    api.SetInformationJobObject(job, _CLASSES[type(info)], byref(info), sizeof(info))


def group_affinity(job: int) -> list[s.GROUP_AFFINITY]:
    groups, size = (s.GROUP_AFFINITY * _MOST_PROCESSOR_GROUPS)(), c_uint32()
    api.QueryInformationJobObject(
        job, c.JobObjectGroupInformationEx, groups, sizeof(groups), byref(size)
    )
    return list(groups[: size.value // sizeof(s.GROUP_AFFINITY)])


def write_group_affinity(job: int, groups: list[s.GROUP_AFFINITY]) -> None:
    array = (s.GROUP_AFFINITY * len(groups))(*groups)
    api.SetInformationJobObject(job, c.JobObjectGroupInformationEx, array, sizeof(array))


def pids(job: int) -> list[int]:
    first = s.JOBOBJECT_BASIC_PROCESS_ID_LIST.ProcessIdList.offset // sizeof(c_size_t)
    slots = _FIRST_SLOTS
    while True:
        buffer = (c_size_t * (first + slots))()
        header = s.JOBOBJECT_BASIC_PROCESS_ID_LIST.from_buffer(buffer)
        try:
            api.QueryInformationJobObject(
                job, c.JobObjectBasicProcessIdList, buffer, sizeof(buffer), None
            )
        except OSError as error:
            if error.winerror != c.ERROR_MORE_DATA:
                raise
        else:
            # A full list may have been cut short without an error. One with room to spare is
            # whole, even while the assigned count still includes a process that is leaving.
            if (count := header.NumberOfProcessIdsInList) < slots:
                return sorted(buffer[first : first + count])
        slots = 2 * max(slots, header.NumberOfAssignedProcesses)
