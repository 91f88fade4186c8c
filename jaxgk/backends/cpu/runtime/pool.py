"""What kernels call: XLA's thread pool and huge pages, in LLVM's own language. It goes with `handler.LIBRARY`."""

EXPORTS = ("jaxgk_run_on_pool", "jaxgk_ask_huge_pages")
_PHASE = "%phase = type {ptr, i64, i1}  ; the function, its tasks, and whether to have no more tasks than threads\n"
# What each kernel's module starts with.
INTERFACE = f"""{_PHASE}
declare void @jaxgk_run_on_pool(ptr, ptr, ptr, i64)
declare void @jaxgk_ask_huge_pages(ptr, i64)
"""

LIBRARY = (
    _PHASE
    + """
; Tickets drawn, tasks finished, holders, buffers, phases, tasks, threads, workers begun, and each phase's taken tasks.
%job = type {i64, i64, i64, ptr, ptr, i64, i64, i64, [0 x i64]}
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @getpagesize()
declare i32 @madvise(ptr, i64, i32)

; Calls a function of XLA's interface on the frame's context and two more arguments, and says whether it succeeded.
define internal i1 @call_pool(ptr %frame, i64 %function, i64 %size, ptr %first, ptr %second) {
  %arguments = alloca {i64, ptr, ptr, ptr, ptr}
  %context = call ptr @context_of(ptr %frame)
  %a0 = insertvalue {i64, ptr, ptr, ptr, ptr} zeroinitializer, i64 %size, 0
  %a1 = insertvalue {i64, ptr, ptr, ptr, ptr} %a0, ptr %context, 2
  %a2 = insertvalue {i64, ptr, ptr, ptr, ptr} %a1, ptr %first, 3
  %a3 = insertvalue {i64, ptr, ptr, ptr, ptr} %a2, ptr %second, 4
  store {i64, ptr, ptr, ptr, ptr} %a3, ptr %arguments
  %error = call ptr @call_xla(ptr %frame, i64 %function, ptr %arguments)
  %ok = icmp eq ptr %error, null
  br i1 %ok, label %end, label %failed
failed:
  %d0 = insertvalue {i64, ptr, ptr} {i64 24, ptr null, ptr null}, ptr %error, 2
  store {i64, ptr, ptr} %d0, ptr %arguments
  call ptr @call_xla(ptr %frame, i64 2, ptr %arguments)  ; destroys the error
  br label %end
end:
  ret i1 %ok
}

define internal i64 @tasks_of(ptr %phase, i64 %threads) {
  %entry = load %phase, ptr %phase
  %tasks = extractvalue %phase %entry, 1
  %is_capped = extractvalue %phase %entry, 2
  %capped = call i64 @llvm.smin.i64(i64 %tasks, i64 %threads)
  %count = select i1 %is_capped, i64 %capped, i64 %tasks
  ret i64 %count
}

; Tickets are drawn in order, so this only ever waits for tasks that are running: a busy pool cannot deadlock it.
define internal void @await(ptr %job, i64 %count) {
entry:
  %finished.at = getelementptr %job, ptr %job, i64 0, i32 1
  br label %check
check:
  %finished = load atomic i64, ptr %finished.at acquire, align 8
  %is_ready = icmp sge i64 %finished, %count
  br i1 %is_ready, label %ready, label %pause
pause:
  call i32 @sched_yield()
  br label %check
ready:
  ret void
}

; A ticket is good for one task of its phase, which has 64 at most. Each worker goes through a stretch of its own, so
; that it finds in its cache what it left there in the last kernel, and then helps the others from the far end.
define internal i64 @take_task(ptr %taken.at, i64 %tasks, i64 %worker, i64 %threads) {
entry:
  %workers = call i64 @llvm.smin.i64(i64 %tasks, i64 %threads)
  %place = urem i64 %worker, %workers
  %low.scaled = mul i64 %place, %tasks
  %high.scaled = add i64 %low.scaled, %tasks
  %low = udiv i64 %low.scaled, %workers
  %high = udiv i64 %high.scaled, %workers
  %beyond.all = sub i64 64, %tasks
  %beyond.own = sub i64 64, %high
  %all = lshr i64 -1, %beyond.all
  %below = lshr i64 -1, %beyond.own
  %above = shl i64 -1, %low
  %own = and i64 %below, %above
  %seen = load atomic i64, ptr %taken.at monotonic, align 8
  br label %try
try:
  %taken = phi i64 [%seen, %entry], [%now, %try]
  %free = xor i64 %taken, %all
  %free.own = and i64 %free, %own
  %has_own = icmp ne i64 %free.own, 0
  %first = call i64 @llvm.cttz.i64(i64 %free.own, i1 0)
  %unused = call i64 @llvm.ctlz.i64(i64 %free, i1 0)
  %last = sub i64 63, %unused
  %task = select i1 %has_own, i64 %first, i64 %last
  %bit = shl i64 1, %task
  %now = atomicrmw or ptr %taken.at, i64 %bit monotonic
  %was = and i64 %now, %bit
  %is_ours = icmp eq i64 %was, 0
  br i1 %is_ours, label %end, label %try
end:
  ret i64 %task
}

define internal void @work(ptr %job, i64 %worker) {
entry:
  %buffers.at = getelementptr %job, ptr %job, i64 0, i32 3
  %settings = load {ptr, ptr, i64, i64}, ptr %buffers.at
  %buffers = extractvalue {ptr, ptr, i64, i64} %settings, 0
  %phases = extractvalue {ptr, ptr, i64, i64} %settings, 1
  %total = extractvalue {ptr, ptr, i64, i64} %settings, 2
  %threads = extractvalue {ptr, ptr, i64, i64} %settings, 3
  %finished.at = getelementptr %job, ptr %job, i64 0, i32 1
  br label %claim
claim:
  %ticket = atomicrmw add ptr %job, i64 1 monotonic
  %more = icmp slt i64 %ticket, %total
  br i1 %more, label %find, label %end
find:
  %phase = phi ptr [%phases, %claim], [%later, %find]
  %first = phi i64 [0, %claim], [%stop, %find]
  %number = phi i64 [0, %claim], [%next, %find]
  %next = add i64 %number, 1
  %tasks = call i64 @tasks_of(ptr %phase, i64 %threads)
  %stop = add i64 %first, %tasks
  %later = getelementptr %phase, ptr %phase, i64 1
  %is_found = icmp slt i64 %ticket, %stop
  br i1 %is_found, label %run, label %find
run:
  call void @await(ptr %job, i64 %first)
  %function = load ptr, ptr %phase
  %taken.at = getelementptr %job, ptr %job, i64 0, i32 8, i64 %number
  %task = call i64 @take_task(ptr %taken.at, i64 %tasks, i64 %worker, i64 %threads)
  call void %function(ptr %buffers, i64 %task, i64 %tasks)
  atomicrmw add ptr %finished.at, i64 1 release
  br label %claim
end:
  ret void
}

; A helper may start after the call has returned, so the job is on the heap and its last holder frees it.
define internal void @release(ptr %job) {
  %holders.at = getelementptr %job, ptr %job, i64 0, i32 2
  %holders = atomicrmw sub ptr %holders.at, i64 1 acq_rel
  %is_last = icmp eq i64 %holders, 1
  %garbage = select i1 %is_last, ptr %job, ptr null
  call void @free(ptr %garbage)
  ret void
}

define internal void @help(ptr %job) {
  %begun.at = getelementptr %job, ptr %job, i64 0, i32 7
  %worker = atomicrmw add ptr %begun.at, i64 1 monotonic
  call void @work(ptr %job, i64 %worker)
  call void @release(ptr %job)
  ret void
}

define void @jaxgk_run_on_pool(ptr %frame, ptr %buffers, ptr %phases, i64 %count) {
entry:
  %threads.at = alloca i64
  %end = getelementptr %job, ptr null, i64 0, i32 8, i64 %count
  %size = ptrtoint ptr %end to i64
  %spare = alloca i8, i64 %size, align 8
  store i64 1, ptr %threads.at
  call i1 @call_pool(ptr %frame, i64 12, i64 32, ptr %threads.at, ptr null)  ; fails without a pool
  %reported = load i64, ptr %threads.at
  %allocated = call ptr @malloc(i64 %size)
  %is_alone = icmp eq ptr %allocated, null
  %job = select i1 %is_alone, ptr %spare, ptr %allocated
  %available = call i64 @llvm.smax.i64(i64 %reported, i64 1)
  %threads = select i1 %is_alone, i64 1, i64 %available
  br label %count_tasks
count_tasks:
  %i = phi i64 [0, %entry], [%next, %count_tasks]
  %before = phi i64 [0, %entry], [%total, %count_tasks]
  %widest.before = phi i64 [1, %entry], [%widest, %count_tasks]
  %phase = getelementptr %phase, ptr %phases, i64 %i
  %tasks = call i64 @tasks_of(ptr %phase, i64 %threads)
  %total = add i64 %before, %tasks
  %widest = call i64 @llvm.smax.i64(i64 %widest.before, i64 %tasks)
  %next = add i64 %i, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %count_tasks, label %start
start:
  %workers = call i64 @llvm.smin.i64(i64 %widest, i64 %threads)
  %holders = select i1 %is_alone, i64 2, i64 %workers  ; one too many, so that the spare job is never freed
  %j0 = insertvalue %job zeroinitializer, i64 %holders, 2
  %j1 = insertvalue %job %j0, ptr %buffers, 3
  %j2 = insertvalue %job %j1, ptr %phases, 4
  %j3 = insertvalue %job %j2, i64 %total, 5
  %j4 = insertvalue %job %j3, i64 %threads, 6
  %j5 = insertvalue %job %j4, i64 1, 7
  call void @llvm.memset.p0.i64(ptr %job, i8 0, i64 %size, i1 0)
  store %job %j5, ptr %job
  br label %head
head:
  %started = phi i64 [1, %start], [%started.next, %spawn], [%started.next, %refused]
  %wants_help = icmp slt i64 %started, %workers
  br i1 %wants_help, label %spawn, label %join
spawn:
  %is_scheduled = call i1 @call_pool(ptr %frame, i64 11, i64 40, ptr @help, ptr %job)
  %started.next = add i64 %started, 1
  br i1 %is_scheduled, label %head, label %refused
refused:
  call void @release(ptr %job)
  br label %head
join:
  call void @work(ptr %job, i64 0)
  call void @await(ptr %job, i64 %total)
  call void @release(ptr %job)
  ret void
}

; First touching a fresh output in small pages costs more than computing it. 14 is Linux's MADV_HUGEPAGE.
define void @jaxgk_ask_huge_pages(ptr %buffer, i64 %size) {
  %page.32 = call i32 @getpagesize()
  %page = zext i32 %page.32 to i64
  %mask = sub i64 0, %page
  %start = call ptr @llvm.ptrmask.p0.i64(ptr %buffer, i64 %mask)
  call i32 @madvise(ptr %start, i64 %size, i32 14)
  ret void
}
"""
)
