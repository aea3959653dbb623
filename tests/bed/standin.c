/* Answers what Wine's Job Objects lack, as Windows is documented to. It enforces no limit.
 *
 * Loading it rewrites kernel32's and ntdll's export tables, so whatever looks a function up
 * afterwards (ctypes, pywin32) gets ours. This DLL's own imports were bound before: they are Wine's.
 *
 * A job's state lies in a file that every process of the lane maps. Its index there travels with
 * the kernel object, as the group in its security descriptor: so every handle leads to it, in any
 * process, and we hold no handle that would postpone kill-on-close.
 *
 * standin.py is the way to use the functions marked CONTROL.
 */
#define _WIN32_WINNT 0x0A00
#include <windows.h>

#include <psapi.h>
#include <stdio.h>
#include <tlhelp32.h>
#include <winternl.h>

#define CONTROL __declspec(dllexport)
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* What mingw's headers lack. */
#define RATE_MIN_MAX 0x10
#define JobObjectFreezeInformation 18
#define JobObjectMemoryUsageInformation 28
typedef struct { ULONG Flags; BOOLEAN Freeze, Swap; UCHAR Reserved0[2]; ULONG HighEdgeFilter, LowEdgeFilter; } FREEZE;
NTSTATUS NTAPI NtSuspendProcess(HANDLE), NTAPI NtResumeProcess(HANDLE);
typedef struct { ULONG64 JobMemory, PeakJobMemoryUsed; } MEMORY_USAGE;
typedef struct {
    PROCESS_MEMORY_COUNTERS_EX ex;
    SIZE_T PrivateWorkingSetSize;
    ULONG64 SharedCommitUsage;
} COUNTERS_EX2;

/* ---- State ---- */

enum { /* In the order of FIGURES in standin.py. */
    USER_TIME, KERNEL_TIME, PAGE_FAULTS, COMMIT, PEAK,
    READ_OPERATIONS, WRITE_OPERATIONS, READ_BYTES, WRITE_BYTES, FIGURES
};
enum { /* In the order of SETTINGS in standin.py. 0 is the default of each. */
    PROCESSORS, ENCLOSING_RATE, REFUSE_RATES, DROPPED_MESSAGES, NO_EX2,
    PRIVATE_BYTES, WORKING_SET, PRIVATE_WORKING_SET,
    FREEZING, STRICT_AFFINITY, REFUSE_PRIORITY, NO_CONSOLE,
    SLOW_TEARDOWN, CHARGE_ON_ASSIGN, SETTINGS
};

enum { FREEZES, NO_CLASS, REFUSES_WRITES, DROPS_WRITES }; /* As FREEZING in standin.py. */

typedef struct {
    JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits;
    JOBOBJECT_NOTIFICATION_LIMIT_INFORMATION notifications;
    JOBOBJECT_CPU_RATE_CONTROL_INFORMATION rate;
    JOBOBJECT_ASSOCIATE_COMPLETION_PORT port;
    DWORD port_owner, id;
    DWORD parent; /* The job that its first member had joined last, or 0. */
    BOOL has_had_member, frozen, has_group_affinity, terminated;
    ULONG64 figures[FIGURES];
} Job;
typedef struct { DWORD job; char text[252]; } Write;
typedef struct { DWORD job, pid; ULONG64 born, joined; } Member;

/* Each table is a ring, and the counter before it says how many entries it has ever had. */
static struct {
    ULONG64 settings[SETTINGS];
    LONG job_count, write_count, member_count, event_count;
    Job jobs[16384];
    Write writes[4096];
    Member members[4096];
    struct { DWORD event, group; } events[256];
} *shared;

#define SLOT(ring, number) (&shared->ring[(number) % COUNT(shared->ring)])
#define OLDEST(ring, count) max(1, (count) - (LONG)COUNT(shared->ring) + 1)

static SRWLOCK lock = SRWLOCK_INIT;
static BOOL instant;

static BOOL fail(DWORD error) {
    SetLastError(error);
    return FALSE;
}

static BOOL is_tearing_down(Job *job) { return job && job->terminated && shared->settings[SLOW_TEARDOWN]; }

/* ---- Which job a handle means ---- */

static SID_IDENTIFIER_AUTHORITY OURS = {{0, 0, 0, 0, 0, 99}};

static Job *job_of(HANDLE handle) {
    union { SECURITY_DESCRIPTOR aligned; char bytes[256]; } descriptor;
    HANDLE self = GetCurrentProcess(), readable;
    PSID group = NULL;
    DWORD size;
    BOOL defaulted;
    if (!DuplicateHandle(self, handle, self, &readable, READ_CONTROL, FALSE, 0)) return NULL;
    if (GetKernelObjectSecurity(readable, GROUP_SECURITY_INFORMATION, &descriptor, sizeof descriptor, &size))
        GetSecurityDescriptorGroup(&descriptor, &group, &defaulted);
    CloseHandle(readable);
    if (!group || memcmp(GetSidIdentifierAuthority(group), &OURS, sizeof OURS)) return NULL;
    return SLOT(jobs, *GetSidSubAuthority(group, 0));
}

static BOOL grants(HANDLE handle, ACCESS_MASK right) {
    OBJECT_BASIC_INFORMATION info;
    return !NtQueryObject(handle, ObjectBasicInformation, &info, sizeof info, NULL) &&
           info.GrantedAccess & right;
}

static ULONG64 birth(HANDLE process) {
    ULONG64 born = 0, unused;
    GetProcessTimes(process, (FILETIME *)&born, (FILETIME *)&unused, (FILETIME *)&unused, (FILETIME *)&unused);
    return born;
}

static BOOL is_venv_launcher(HANDLE process) {
    WCHAR path[1024] = L"";
    DWORD size = COUNT(path);
    QueryFullProcessImageNameW(process, 0, path, &size);
    return wcsstr(path, L"\\Scripts\\python.exe") != NULL;
}

/* The last job that this process joined, or that an ancestor had joined when it had its child.
 * A launcher never loads this DLL, so its job is made up here. That holds only its own child. */
static Job *own_job(void) {
    static Job launchers = {.limits.BasicLimitInformation.LimitFlags =
                                JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK};
    DWORD pid = GetCurrentProcessId(), generation = 0;
    ULONG64 before = ~0ull;
    for (HANDLE process; (process = OpenProcess(PROCESS_QUERY_INFORMATION, FALSE, pid));) {
        PROCESS_BASIC_INFORMATION info = {0};
        ULONG64 born = birth(process);
        NtQueryInformationProcess(process, ProcessBasicInformation, &info, sizeof info, NULL);
        BOOL launched_us = generation++ == 1 && is_venv_launcher(process);
        CloseHandle(process);
        if (born >= before) break; /* The parent is gone, and its pid was reused. */
        if (launched_us) return &launchers;
        for (LONG n = shared->member_count; n >= OLDEST(members, shared->member_count); n--) {
            Member *member = SLOT(members, n);
            if (member->pid == pid && member->born == born && member->joined <= before)
                return SLOT(jobs, member->job);
        }
        pid = info.InheritedFromUniqueProcessId;
        before = born;
    }
    return NULL;
}

/* ---- Writes ---- */

static DWORD my_GetActiveProcessorCount(WORD group);

/* What a test has asked for, or else what the lane poses as. 0 means the true count. */
static DWORD processors(void) {
    char text[8] = "";
    DWORD error = GetLastError();
    GetEnvironmentVariableA("JOBCTL_STANDIN_PROCESSORS", text, sizeof text);
    SetLastError(error);
    return shared->settings[PROCESSORS] ?: atoi(text);
}

static BOOL mask_is_legal(ULONG64 mask) {
    DWORD count = my_GetActiveProcessorCount(0);
    return mask && (count >= 64 || !(mask >> count));
}

/* Members really stop, so that a test can watch them. Their own suspend counts serve for that. */
static void stop_members(HANDLE handle, BOOL stop) {
    struct { JOBOBJECT_BASIC_PROCESS_ID_LIST list; ULONG_PTR more[1023]; } now;
    ULONG_PTR *pids = (ULONG_PTR *)((char *)&now + offsetof(JOBOBJECT_BASIC_PROCESS_ID_LIST, ProcessIdList)), done[1024];
    for (DWORD count = 0, before = -1; count != before;) {
        before = count;
        if (!QueryInformationJobObject(handle, JobObjectBasicProcessIdList, &now, sizeof now, NULL)) return;
        for (DWORD i = 0; i < now.list.NumberOfProcessIdsInList && count < COUNT(done); i++) {
            DWORD seen = 0;
            while (seen < count && done[seen] != pids[i]) seen++;
            if (seen < count) continue;
            HANDLE process = OpenProcess(PROCESS_SUSPEND_RESUME, FALSE, done[count++] = pids[i]);
            (stop ? NtSuspendProcess : NtResumeProcess)(process);
            CloseHandle(process);
        }
        if (!stop) return; /* Whatever is born now was never stopped. */
    }
}

static BOOL set_limits(HANDLE handle, Job *job, JOBOBJECT_EXTENDED_LIMIT_INFORMATION *info) {
    JOBOBJECT_BASIC_LIMIT_INFORMATION *basic = &info->BasicLimitInformation;
    DWORD flags = basic->LimitFlags, clash = JOB_OBJECT_LIMIT_JOB_TIME | JOB_OBJECT_LIMIT_PRESERVE_JOB_TIME;
    if ((flags & clash) == clash) return fail(ERROR_INVALID_PARAMETER);
    if (flags & JOB_OBJECT_LIMIT_AFFINITY) {
        if (!mask_is_legal(basic->Affinity)) return fail(ERROR_INVALID_PARAMETER);
        if (job->has_group_affinity && shared->settings[STRICT_AFFINITY]) return fail(ERROR_INVALID_PARAMETER);
    }
    if (flags & JOB_OBJECT_LIMIT_PRIORITY_CLASS) {
        DWORD class = basic->PriorityClass;
        BOOL is_modest = class == IDLE_PRIORITY_CLASS || class == BELOW_NORMAL_PRIORITY_CLASS || class == NORMAL_PRIORITY_CLASS;
        if (!is_modest || shared->settings[REFUSE_PRIORITY]) return fail(ERROR_PRIVILEGE_NOT_HELD);
    }
    job->has_group_affinity = FALSE;
    if (!SetInformationJobObject(handle, JobObjectExtendedLimitInformation, info, sizeof *info)) return FALSE;
    job->limits = (JOBOBJECT_EXTENDED_LIMIT_INFORMATION){.BasicLimitInformation = *basic};
    if (!(flags & JOB_OBJECT_LIMIT_ACTIVE_PROCESS)) job->limits.BasicLimitInformation.ActiveProcessLimit = 0;
    /* Memory limits are kept as whole pages. */
    if (flags & JOB_OBJECT_LIMIT_JOB_MEMORY) job->limits.JobMemoryLimit = info->JobMemoryLimit & ~4095ull;
    if (flags & JOB_OBJECT_LIMIT_PROCESS_MEMORY) job->limits.ProcessMemoryLimit = info->ProcessMemoryLimit & ~4095ull;
    return TRUE;
}

static BOOL rate_is_legal(Job *job, JOBOBJECT_CPU_RATE_CONTROL_INFORMATION *info) {
    enum { ON = JOB_OBJECT_CPU_RATE_CONTROL_ENABLE };
    switch (info->ControlFlags & ~JOB_OBJECT_CPU_RATE_CONTROL_NOTIFY) {
    case 0:
        return !info->ControlFlags && job->rate.ControlFlags & ON;
    case ON:
    case ON | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP:
        return info->CpuRate >= 1 && info->CpuRate <= 10000;
    case ON | JOB_OBJECT_CPU_RATE_CONTROL_WEIGHT_BASED:
        return info->Weight >= 1 && info->Weight <= 9;
    case ON | RATE_MIN_MAX:
        return HIWORD(info->CpuRate) >= max(1, LOWORD(info->CpuRate)) && HIWORD(info->CpuRate) <= 10000;
    default: /* Also a weight with a hard cap, which Microsoft leaves open: nobody should send it. */
        return FALSE;
    }
}

/* Declares `info` as the caller's buffer, which must have exactly that type's size. */
#define EXPECT(type)                                      \
    if (size != sizeof(type)) return fail(ERROR_BAD_LENGTH); \
    type *info = buffer

static BOOL set(HANDLE handle, Job *job, int class, void *buffer, DWORD size, char *log) {
    switch (class) {
    case JobObjectExtendedLimitInformation: {
        EXPECT(JOBOBJECT_EXTENDED_LIMIT_INFORMATION);
        JOBOBJECT_BASIC_LIMIT_INFORMATION *basic = &info->BasicLimitInformation;
        sprintf(log, "flags=%lu JobMemoryLimit=%llu ProcessMemoryLimit=%llu ActiveProcessLimit=%lu PerJobUserTimeLimit=%lld"
                     " Affinity=%llu PriorityClass=%lu",
                basic->LimitFlags, info->JobMemoryLimit, info->ProcessMemoryLimit,
                basic->ActiveProcessLimit, basic->PerJobUserTimeLimit.QuadPart, basic->Affinity, basic->PriorityClass);
        return set_limits(handle, job, info);
    }
    case JobObjectCpuRateControlInformation: {
        EXPECT(JOBOBJECT_CPU_RATE_CONTROL_INFORMATION);
        BOOL weight = info->ControlFlags & JOB_OBJECT_CPU_RATE_CONTROL_WEIGHT_BASED;
        sprintf(log, "flags=%lu %s=%lu", info->ControlFlags, weight ? "Weight" : "CpuRate", info->CpuRate);
        if (shared->settings[REFUSE_RATES]) return fail(ERROR_NOT_SUPPORTED);
        if (!rate_is_legal(job, info)) return fail(ERROR_INVALID_PARAMETER);
        job->rate = info->ControlFlags ? *info : (JOBOBJECT_CPU_RATE_CONTROL_INFORMATION){0};
        return TRUE;
    }
    case JobObjectNotificationLimitInformation: {
        EXPECT(JOBOBJECT_NOTIFICATION_LIMIT_INFORMATION);
        sprintf(log, "flags=%lu JobMemoryLimit=%llu", info->LimitFlags, info->JobMemoryLimit);
        if (info->LimitFlags & ~JOB_OBJECT_NOTIFICATION_LIMIT_VALID_FLAGS) return fail(ERROR_INVALID_PARAMETER);
        job->notifications = *info;
        return TRUE;
    }
    case JobObjectGroupInformationEx: { /* Only the first group. */
        EXPECT(GROUP_AFFINITY);
        sprintf(log, "Group=%u Mask=%llu", info->Group, info->Mask);
        if (info->Group || !mask_is_legal(info->Mask)) return fail(ERROR_INVALID_PARAMETER);
        job->limits.BasicLimitInformation.LimitFlags |= JOB_OBJECT_LIMIT_AFFINITY;
        job->limits.BasicLimitInformation.Affinity = info->Mask;
        return job->has_group_affinity = TRUE;
    }
    case JobObjectFreezeInformation: {
        ULONG64 mode = shared->settings[FREEZING];
        if (mode == NO_CLASS) return fail(ERROR_INVALID_PARAMETER);
        EXPECT(FREEZE);
        sprintf(log, "flags=%lu Freeze=%u Swap=%u", info->Flags, info->Freeze, info->Swap);
        if (mode != FREEZES) return mode == DROPS_WRITES || fail(ERROR_NOT_SUPPORTED);
        /* Windows may refuse a freeze or a thaw that changes nothing, so nobody should send one. */
        if (info->Flags != 1 || !info->Freeze == !job->frozen) return fail(ERROR_INVALID_PARAMETER);
        stop_members(handle, job->frozen = info->Freeze);
        return TRUE;
    }
    case JobObjectAssociateCompletionPortInformation: {
        EXPECT(JOBOBJECT_ASSOCIATE_COMPLETION_PORT);
        sprintf(log, "CompletionKey=%llu", (ULONG64)info->CompletionKey);
        if (!SetInformationJobObject(handle, class, info, size)) return FALSE;
        job->port = *info;
        job->port_owner = GetCurrentProcessId();
        return TRUE;
    }
    default:
        return SetInformationJobObject(handle, class, buffer, size);
    }
}

/* ---- Queries. `handle` is NULL for the caller's own job, which Wine cannot count. ---- */

static BOOL account(HANDLE handle, Job *job, JOBOBJECT_BASIC_ACCOUNTING_INFORMATION *info) {
    *info = (JOBOBJECT_BASIC_ACCOUNTING_INFORMATION){.TotalProcesses = 1, .ActiveProcesses = 1};
    if (handle && !QueryInformationJobObject(handle, JobObjectBasicAccountingInformation, info, sizeof *info, NULL))
        return FALSE;
    info->TotalUserTime.QuadPart = info->ThisPeriodTotalUserTime.QuadPart = job->figures[USER_TIME];
    info->TotalKernelTime.QuadPart = info->ThisPeriodTotalKernelTime.QuadPart = job->figures[KERNEL_TIME];
    info->TotalPageFaultCount = job->figures[PAGE_FAULTS];
    return TRUE;
}

static BOOL query(HANDLE handle, Job *job, int class, void *buffer, DWORD size, DWORD *written) {
    *written = size;
    switch (class) {
    case JobObjectBasicAccountingInformation: {
        EXPECT(JOBOBJECT_BASIC_ACCOUNTING_INFORMATION);
        return account(handle, job, info);
    }
    case JobObjectBasicAndIoAccountingInformation: {
        EXPECT(JOBOBJECT_BASIC_AND_IO_ACCOUNTING_INFORMATION);
        info->IoInfo = (IO_COUNTERS){
            .ReadOperationCount = job->figures[READ_OPERATIONS],
            .WriteOperationCount = job->figures[WRITE_OPERATIONS],
            .ReadTransferCount = job->figures[READ_BYTES],
            .WriteTransferCount = job->figures[WRITE_BYTES],
        };
        return account(handle, job, &info->BasicInfo);
    }
    case JobObjectExtendedLimitInformation: {
        EXPECT(JOBOBJECT_EXTENDED_LIMIT_INFORMATION);
        *info = job->limits;
        info->PeakJobMemoryUsed = job->figures[PEAK];
        info->PeakProcessMemoryUsed = job->figures[PEAK] / 2; /* Unlike, so that a mix-up shows. */
        return TRUE;
    }
    case JobObjectNotificationLimitInformation: {
        EXPECT(JOBOBJECT_NOTIFICATION_LIMIT_INFORMATION);
        *info = job->notifications;
        return TRUE;
    }
    case JobObjectCpuRateControlInformation: {
        EXPECT(JOBOBJECT_CPU_RATE_CONTROL_INFORMATION);
        *info = job->rate;
        return TRUE;
    }
    case JobObjectGroupInformationEx: {
        if (size < sizeof(GROUP_AFFINITY)) return fail(ERROR_INSUFFICIENT_BUFFER);
        *(GROUP_AFFINITY *)buffer = (GROUP_AFFINITY){.Mask = job->limits.BasicLimitInformation.Affinity};
        *written = job->limits.BasicLimitInformation.LimitFlags & JOB_OBJECT_LIMIT_AFFINITY ? sizeof(GROUP_AFFINITY) : 0;
        return TRUE;
    }
    case JobObjectFreezeInformation: {
        if (shared->settings[FREEZING] == NO_CLASS) return fail(ERROR_INVALID_PARAMETER);
        EXPECT(FREEZE);
        *info = (FREEZE){.Freeze = job->frozen};
        return TRUE;
    }
    case JobObjectBasicProcessIdList:
        if (!is_tearing_down(job)) return QueryInformationJobObject(handle, class, buffer, size, written);
        *(JOBOBJECT_BASIC_PROCESS_ID_LIST *)buffer = (JOBOBJECT_BASIC_PROCESS_ID_LIST){0};
        return TRUE;
    case JobObjectMemoryUsageInformation: {
        EXPECT(MEMORY_USAGE);
        *info = (MEMORY_USAGE){job->figures[COMMIT], job->figures[PEAK]};
        return TRUE;
    }
    default:
        return QueryInformationJobObject(handle, class, buffer, size, written);
    }
}

/* ---- Our versions of kernel32's functions ---- */

static HANDLE my_CreateJobObjectW(SECURITY_ATTRIBUTES *given, const WCHAR *name) {
    SECURITY_DESCRIPTOR descriptor;
    SECURITY_ATTRIBUTES attributes = {sizeof attributes, &descriptor, given && given->bInheritHandle};
    SID group;
    DWORD id = InterlockedIncrement(&shared->job_count);
    *SLOT(jobs, id) = (Job){0};
    InitializeSid(&group, &OURS, 1);
    *GetSidSubAuthority(&group, 0) = id;
    InitializeSecurityDescriptor(&descriptor, SECURITY_DESCRIPTOR_REVISION);
    SetSecurityDescriptorGroup(&descriptor, &group, FALSE);
    HANDLE handle = CreateJobObjectW(&attributes, name);
    if (handle && GetLastError() != ERROR_ALREADY_EXISTS) SLOT(jobs, id)->id = id;
    return handle;
}

static BOOL my_TerminateJobObject(HANDLE handle, UINT code) {
    Job *job = shared->settings[SLOW_TEARDOWN] ? job_of(handle) : NULL;
    return job ? (job->terminated = TRUE) : TerminateJobObject(handle, code);
}

CONTROL BOOL post(DWORD id, DWORD message, DWORD pid);

static BOOL my_AssignProcessToJobObject(HANDLE handle, HANDLE process) {
    Job *job = job_of(handle);
    HANDLE self = GetCurrentProcess(), readable;
    if (is_tearing_down(job)) return fail(ERROR_ACCESS_DENIED);
    if (!AssignProcessToJobObject(handle, process)) return FALSE;
    if (job && DuplicateHandle(self, process, self, &readable, PROCESS_QUERY_INFORMATION, FALSE, 0)) {
        Member member = {job->id, GetProcessId(readable), birth(readable)};
        for (LONG n = shared->member_count; !job->has_had_member && n >= OLDEST(members, shared->member_count); n--) {
            Member *earlier = SLOT(members, n);
            if (earlier->pid != member.pid || earlier->born != member.born) continue;
            job->parent = earlier->job;
            break;
        }
        job->has_had_member = TRUE;
        if (shared->settings[CHARGE_ON_ASSIGN]) {
            ULONG64 commit = job->figures[COMMIT] += shared->settings[PRIVATE_BYTES], limit = job->limits.JobMemoryLimit;
            if (limit && commit > limit) post(job->id, JOB_OBJECT_MSG_JOB_MEMORY_LIMIT, member.pid);
        }
        GetSystemTimePreciseAsFileTime((FILETIME *)&member.joined);
        *SLOT(members, InterlockedIncrement(&shared->member_count)) = member;
        CloseHandle(readable);
    }
    return TRUE;
}

static BOOL my_SetInformationJobObject(HANDLE handle, int class, void *buffer, DWORD size) {
    char fields[220] = "";
    Job *job = job_of(handle);
    if (!job) return SetInformationJobObject(handle, class, buffer, size);
    AcquireSRWLockExclusive(&lock);
    BOOL ok = grants(handle, JOB_OBJECT_SET_ATTRIBUTES) ? set(handle, job, class, buffer, size, fields)
                                                        : fail(ERROR_ACCESS_DENIED);
    DWORD error = ok ? 0 : GetLastError();
    Write *write = SLOT(writes, InterlockedIncrement(&shared->write_count));
    sprintf(write->text, "info_class=%d error=%lu %s", class, error, fields);
    write->job = job->id;
    ReleaseSRWLockExclusive(&lock);
    return ok || fail(error);
}

/* Not inlined, so that the instant answer does not pay for its stack frame. */
static __attribute__((noinline)) BOOL find_and_query(HANDLE handle, int class, void *buffer, DWORD size, DWORD *written) {
    DWORD unused;
    Job *job = handle ? job_of(handle) : own_job();
    Job enclosing = {.rate = {
        .ControlFlags = JOB_OBJECT_CPU_RATE_CONTROL_ENABLE | JOB_OBJECT_CPU_RATE_CONTROL_HARD_CAP,
        .CpuRate = shared->settings[ENCLOSING_RATE],
    }};
    if (!handle && (!job || !job->id) && enclosing.rate.CpuRate) job = &enclosing;
    if (!handle && !job) { /* In no job, or in one that a launcher made without us. */
        BOOL inside = FALSE;
        IsProcessInJob(GetCurrentProcess(), NULL, &inside);
        if (!inside) return fail(ERROR_ACCESS_DENIED);
        enclosing = (Job){0};
        job = &enclosing;
    }
    if (!job) return QueryInformationJobObject(handle, class, buffer, size, written);
    if (handle && !grants(handle, JOB_OBJECT_QUERY)) return fail(ERROR_ACCESS_DENIED);
    AcquireSRWLockShared(&lock);
    BOOL ok = query(handle, job, class, buffer, size, written ? written : &unused);
    ReleaseSRWLockShared(&lock);
    return ok;
}

static BOOL my_QueryInformationJobObject(HANDLE handle, int class, void *buffer, DWORD size, DWORD *written) {
    if (instant && class == JobObjectBasicAccountingInformation) {
        /* A long build's figures. Zeros would flatter whoever makes fewer numbers, since Python keeps small ones. */
        *(JOBOBJECT_BASIC_ACCOUNTING_INFORMATION *)buffer = (JOBOBJECT_BASIC_ACCOUNTING_INFORMATION){
            {.QuadPart = 50012345678}, {.QuadPart = 7500000}, {.QuadPart = 50012345678}, {.QuadPart = 7500000},
            1234567, 40, 3, 0};
        return TRUE;
    }
    return find_and_query(handle, class, buffer, size, written);
}

static BOOL my_IsProcessInJob(HANDLE process, HANDLE job, BOOL *inside) {
    if (!IsProcessInJob(process, job, inside)) return FALSE;
    if (!job && shared->settings[ENCLOSING_RATE]) *inside = TRUE;
    return TRUE;
}

static BOOL is_dropped(HANDLE port, DWORD message, ULONG_PTR key) {
    if (message >= 64 || !(shared->settings[DROPPED_MESSAGES] >> message & 1)) return FALSE;
    for (Job *job = shared->jobs; job < shared->jobs + COUNT(shared->jobs); job++)
        if (job->port_owner == GetCurrentProcessId() && job->port.CompletionPort == port &&
            job->port.CompletionKey == (void *)key)
            return TRUE;
    return FALSE; /* Someone else's port, such as asyncio's. */
}

static DWORD port_reader; /* The thread that last waited on a port. */

static BOOL my_GetQueuedCompletionStatus(HANDLE port, DWORD *message, ULONG_PTR *key, OVERLAPPED **value, DWORD timeout) {
    port_reader = GetCurrentThreadId();
    while (GetQueuedCompletionStatus(port, message, key, value, timeout))
        if (!is_dropped(port, *message, *key)) return TRUE;
    return FALSE;
}

static DWORD my_GetActiveProcessorCount(WORD group) {
    DWORD count = processors();
    if (!count) return GetActiveProcessorCount(group);
    if (group == ALL_PROCESSOR_GROUPS) return count;
    return group * 64u < count ? min(64, count - group * 64) : fail(ERROR_INVALID_PARAMETER);
}

static DWORD my_GetActiveProcessorGroupCount(void) {
    DWORD count = processors();
    return count ? (count + 63) / 64 : GetActiveProcessorGroupCount();
}

static BOOL my_GetProcessAffinityMask(HANDLE process, DWORD_PTR *allowed, DWORD_PTR *present) {
    DWORD count = processors();
    if (!GetProcessAffinityMask(process, allowed, present)) return FALSE;
    if (count && *allowed == *present) *allowed = *present = count >= 64 ? ~0ull : (1ull << count) - 1;
    return TRUE;
}

/* ---- A console, which every process is on. Wine 8 delivers no Ctrl+Break, even with one. ---- */

static DWORD list_processes(DWORD *pids, DWORD *parents, DWORD room) {
    PROCESSENTRY32W entry = {sizeof entry};
    HANDLE snapshot = CreateToolhelp32Snapshot(TH32CS_SNAPPROCESS, 0);
    DWORD count = 0;
    for (BOOL more = Process32FirstW(snapshot, &entry); more; more = Process32NextW(snapshot, &entry), count++) {
        if (count < room) pids[count] = entry.th32ProcessID;
        if (count < room && parents) parents[count] = entry.th32ParentProcessID;
    }
    CloseHandle(snapshot);
    return count;
}

static DWORD my_GetConsoleProcessList(DWORD *pids, DWORD room) {
    return shared->settings[NO_CONSOLE] ? (DWORD)fail(ERROR_INVALID_HANDLE) : list_processes(pids, NULL, room);
}

/* As Windows does, run the handlers on a new thread. A group is taken to be a process's descendants. */
static BOOL deliver(DWORD event, DWORD pid, ULONG64 not_before, DWORD *pids, DWORD *parents, DWORD count) {
    void *routine = GetProcAddress(GetModuleHandleW(L"kernelbase"), "CtrlRoutine");
    HANDLE process = OpenProcess(PROCESS_ALL_ACCESS, FALSE, pid), thread = NULL;
    ULONG64 born = birth(process);
    if (process && born > not_before) { /* Or its parent was an earlier process with that pid. */
        for (DWORD i = 0; i < count; i++)
            if (parents[i] == pid) deliver(event, pids[i], born, pids, parents, count);
        thread = CreateRemoteThread(process, NULL, 0, routine, (void *)(ULONG_PTR)event, 0, NULL);
    }
    CloseHandle(process);
    return thread && CloseHandle(thread);
}

static BOOL my_GenerateConsoleCtrlEvent(DWORD event, DWORD group) {
    DWORD pids[1024], parents[1024], count = list_processes(pids, parents, COUNT(pids));
    LONG n = InterlockedIncrement(&shared->event_count);
    SLOT(events, n)->event = event;
    SLOT(events, n)->group = group;
    if (shared->settings[NO_CONSOLE]) return fail(ERROR_INVALID_HANDLE);
    if (event == CTRL_C_EVENT) return TRUE; /* A new process group ignores it. */
    return deliver(event, group, 0, pids, parents, min(count, COUNT(pids))) || fail(ERROR_INVALID_PARAMETER);
}

static BOOL my_K32GetProcessMemoryInfo(HANDLE process, COUNTERS_EX2 *info, DWORD size) {
    ULONG64 *settings = shared->settings;
    if (!K32GetProcessMemoryInfo(process, (PROCESS_MEMORY_COUNTERS *)info, size)) return FALSE;
    if (settings[PRIVATE_BYTES]) info->ex.PagefileUsage = settings[PRIVATE_BYTES];
    if (settings[WORKING_SET]) info->ex.WorkingSetSize = settings[WORKING_SET];
    if (size >= sizeof info->ex) {
        info->ex.cb = sizeof info->ex;
        info->ex.PrivateUsage = info->ex.PagefileUsage;
    }
    if (size >= sizeof *info && !settings[NO_EX2]) {
        info->ex.cb = sizeof *info;
        info->PrivateWorkingSetSize = settings[PRIVATE_WORKING_SET] ?: min(info->ex.PrivateUsage, info->ex.WorkingSetSize);
        info->SharedCommitUsage = 0;
    }
    return TRUE;
}

/* ---- Hooks. Each fails on demand, or else calls our version, or else Wine's. ---- */

enum { /* How a function says that it failed. */
    ZERO,
    MINUS_ONE,
    NT_STATUS,
    ONLY_BY_NAME, /* Zero. Passed over by "the Nth call": it waits, cleans up or cannot fail. */
};

#define HOOKS(OWN, WINE)                                                                     \
    OWN(CreateJobObjectW, ZERO) OWN(AssignProcessToJobObject, ZERO) OWN(IsProcessInJob, ZERO) \
    OWN(SetInformationJobObject, ZERO) OWN(QueryInformationJobObject, ZERO)                  \
    OWN(K32GetProcessMemoryInfo, ZERO) OWN(GetQueuedCompletionStatus, ONLY_BY_NAME)          \
    OWN(GetActiveProcessorCount, ZERO) OWN(GetActiveProcessorGroupCount, ZERO)               \
    WINE(OpenJobObjectW, ZERO) OWN(TerminateJobObject, ZERO)                                 \
    WINE(CreateIoCompletionPort, ZERO) WINE(PostQueuedCompletionStatus, ZERO)                \
    WINE(OpenProcess, ZERO) WINE(TerminateProcess, ZERO) WINE(GetProcessId, ZERO)            \
    WINE(GetProcessTimes, ZERO) WINE(QueryFullProcessImageNameW, ZERO)                       \
    OWN(GetProcessAffinityMask, ZERO) WINE(GlobalMemoryStatusEx, ZERO)                      \
    WINE(DuplicateHandle, ZERO) WINE(CloseHandle, ONLY_BY_NAME)                              \
    WINE(CreateToolhelp32Snapshot, MINUS_ONE) WINE(ResumeThread, MINUS_ONE)                  \
    OWN(GetConsoleProcessList, ONLY_BY_NAME) OWN(GenerateConsoleCtrlEvent, ONLY_BY_NAME)     \
    WINE(CreateEventW, ZERO) WINE(OpenFileMappingW, ZERO) WINE(NtSuspendProcess, NT_STATUS)  \
    WINE(NtResumeProcess, NT_STATUS) WINE(NtOpenDirectoryObject, NT_STATUS)

static struct {
    char name[64]; /* Empty for any call. */
    DWORD error, any_thread;
    LONG skip, times;
    const char *hit;
} fault;

static BOOL must_fail(const char *name, int style) {
    if (!fault.any_thread && port_reader == GetCurrentThreadId()) return FALSE;
    if (*fault.name ? strcmp(fault.name, name) : style == ONLY_BY_NAME) return FALSE;
    if (InterlockedDecrement(&fault.skip) >= 0 || InterlockedDecrement(&fault.times) < 0) return FALSE;
    fault.hit = name;
    return TRUE;
}

static INT_PTR failure(int style) {
    if (style == NT_STATUS) return 0xC0070000 | fault.error; /* A Win32 error as an NTSTATUS. */
    SetLastError(fault.error);
    return style == MINUS_ONE ? -1 : 0;
}

/* On x64 the caller cleans the stack, so one signature serves up to seven integer arguments. */
typedef INT_PTR Function(INT_PTR, INT_PTR, INT_PTR, INT_PTR, INT_PTR, INT_PTR, INT_PTR);

#define DEFINE(name, style, version)                                                                  \
    static Function *volatile next_##name = (Function *)(void *)version;                              \
    static INT_PTR hook_##name(INT_PTR a, INT_PTR b, INT_PTR c, INT_PTR d, INT_PTR e, INT_PTR f, INT_PTR g) { \
        if (fault.times > 0 && must_fail(#name, style)) return failure(style);                        \
        return next_##name(a, b, c, d, e, f, g);                                                      \
    }
#define DEFINE_OWN(name, style) DEFINE(name, style, my_##name)
#define DEFINE_WINE(name, style) DEFINE(name, style, NULL)
HOOKS(DEFINE_OWN, DEFINE_WINE)

#define ENTRY(name, style) {#name, style, hook_##name, &next_##name},
static const struct Hook {
    const char *name;
    int style;
    Function *hook, *volatile *next;
} hooks[] = {HOOKS(ENTRY, ENTRY)};

/* An export is a 32-bit offset from its module, so it points at a jump that lies just above. */
static BOOL redirect(const WCHAR *module, BOOL native) {
    BYTE *base = (BYTE *)GetModuleHandleW(module), *jump = NULL;
    IMAGE_NT_HEADERS *headers = (void *)(base + ((IMAGE_DOS_HEADER *)base)->e_lfanew);
    IMAGE_EXPORT_DIRECTORY *exports =
        (void *)(base + headers->OptionalHeader.DataDirectory[IMAGE_DIRECTORY_ENTRY_EXPORT].VirtualAddress);
    DWORD *names = (void *)(base + exports->AddressOfNames), *offsets = (void *)(base + exports->AddressOfFunctions);
    WORD *ordinals = (void *)(base + exports->AddressOfNameOrdinals);
    for (ULONG64 offset = 1 << 24; !jump && offset < 1u << 31; offset += 1 << 24)
        jump = VirtualAlloc(base + offset, 4096, MEM_RESERVE | MEM_COMMIT, PAGE_EXECUTE_READWRITE);
    if (!jump) return FALSE;

    for (const struct Hook *hook = hooks; hook < hooks + COUNT(hooks); hook++) {
        DWORD i = 0, protection;
        if ((hook->style == NT_STATUS) != native) continue;
        while (strcmp((char *)base + names[i], hook->name))
            if (++i == exports->NumberOfNames) return FALSE;
        if (!*hook->next) *hook->next = (Function *)(void *)GetProcAddress((HMODULE)base, hook->name);
        memcpy(jump, "\xff\x25\0\0\0\0", 6); /* Jump to the address that follows. */
        memcpy(jump + 6, &hook->hook, 8);
        DWORD *offset = offsets + ordinals[i];
        VirtualProtect(offset, sizeof *offset, PAGE_READWRITE, &protection);
        *offset = jump - base;
        VirtualProtect(offset, sizeof *offset, protection, &protection);
        jump += 16;
    }
    return TRUE;
}

BOOL WINAPI DllMain(HINSTANCE instance, DWORD reason, void *reserved) {
    WCHAR path[1024] = L"";
    if (reason != DLL_PROCESS_ATTACH) return TRUE;
    GetEnvironmentVariableW(L"JOBCTL_STANDIN_STATE", path, COUNT(path));
    HANDLE file = CreateFileW(path, GENERIC_READ | GENERIC_WRITE, FILE_SHARE_READ | FILE_SHARE_WRITE, NULL, OPEN_ALWAYS, 0, NULL);
    if (file == INVALID_HANDLE_VALUE) return FALSE;
    HANDLE mapping = CreateFileMappingW(file, NULL, PAGE_READWRITE, 0, sizeof *shared, NULL);
    shared = MapViewOfFile(mapping, FILE_MAP_WRITE, 0, 0, 0);
    CloseHandle(mapping);
    CloseHandle(file);
    return shared && redirect(L"kernel32", FALSE) && redirect(L"ntdll", TRUE);
}

/* ---- Controls ---- */

/* The id of the job with this name, or of the newest job. 0 if there is none. */
CONTROL DWORD find_job(const WCHAR *name) {
    if (!name) {
        for (LONG id = shared->job_count; id >= OLDEST(jobs, shared->job_count); id--)
            if (SLOT(jobs, id)->id) return id;
        return 0;
    }
    HANDLE handle = OpenJobObjectW(JOB_OBJECT_QUERY, FALSE, name);
    Job *job = job_of(handle);
    CloseHandle(handle);
    return job ? job->id : 0;
}

/* The job's next write after number *cursor, or NULL. */
CONTROL const char *next_write(DWORD id, LONG *cursor) {
    for (LONG n = max(*cursor + 1, OLDEST(writes, shared->write_count)); n <= shared->write_count; n++)
        if (SLOT(writes, n)->job == id) return SLOT(writes, *cursor = n)->text;
    return NULL;
}

CONTROL void set_figure(DWORD id, int figure, ULONG64 value) {
    ULONG64 *figures = SLOT(jobs, id)->figures;
    figures[figure] = value;
    figures[PEAK] = max(figures[PEAK], figures[COMMIT]);
}

CONTROL BOOL post(DWORD id, DWORD message, DWORD pid) {
    Job *job = SLOT(jobs, id);
    HANDLE owner = OpenProcess(PROCESS_DUP_HANDLE, FALSE, job->port_owner), port = NULL;
    BOOL ok = DuplicateHandle(owner, job->port.CompletionPort, GetCurrentProcess(), &port, 0, FALSE, DUPLICATE_SAME_ACCESS) &&
              PostQueuedCompletionStatus(port, message, (ULONG_PTR)job->port.CompletionKey, (void *)(ULONG_PTR)pid);
    CloseHandle(port);
    CloseHandle(owner);
    return ok;
}

CONTROL DWORD parent_of(DWORD id) { return SLOT(jobs, id)->parent; }

/* How many console events of this kind have been aimed at a process group since the last reset. */
CONTROL LONG events_sent(DWORD event, DWORD group) {
    LONG count = 0;
    for (LONG n = OLDEST(events, shared->event_count); n <= shared->event_count; n++)
        count += SLOT(events, n)->event == event && SLOT(events, n)->group == group;
    return count;
}

CONTROL void forget_events(void) { shared->event_count = 0; }
CONTROL void set_setting(int setting, ULONG64 value) { shared->settings[setting] = value; }
CONTROL void set_instant(BOOL on) { instant = on; }
CONTROL const char *hook_name(DWORD index) { return index < COUNT(hooks) ? hooks[index].name : NULL; }
CONTROL const char *failed_call(void) { return fault.hit; }

CONTROL void set_fault(const char *name, DWORD error, LONG skip, LONG times, BOOL any_thread) {
    InterlockedExchange(&fault.times, 0);
    lstrcpynA(fault.name, name, sizeof fault.name);
    fault.error = error;
    fault.any_thread = any_thread;
    if (port_reader == GetCurrentThreadId()) port_reader = 0; /* A test that read a port itself. */
    fault.skip = skip;
    fault.hit = NULL;
    InterlockedExchange(&fault.times, times);
}

/* Wine's GetProcessHandleCount always says 0. */
CONTROL LONG handle_count(DWORD pid) {
    static union { SYSTEM_HANDLE_INFORMATION list; char room[1 << 21]; } all;
    LONG count = 0;
    if (NtQuerySystemInformation(16 /* SystemHandleInformation */, &all, sizeof all, NULL)) return -1;
    SYSTEM_HANDLE_ENTRY *handles = (void *)(all.room + offsetof(SYSTEM_HANDLE_INFORMATION, Handle));
    for (ULONG i = 0; i < all.list.Count; i++) count += handles[i].OwnerPid == pid;
    return count;
}

/* The floor for a binding: the same export, called from C. */
CONTROL void query_loop(HANDLE job, ULONG64 count) {
    JOBOBJECT_BASIC_ACCOUNTING_INFORMATION info;
    __typeof__(QueryInformationJobObject) *call =
        (void *)GetProcAddress(GetModuleHandleW(L"kernel32"), "QueryInformationJobObject");
    while (count--) call(job, JobObjectBasicAccountingInformation, &info, sizeof info, NULL);
}
