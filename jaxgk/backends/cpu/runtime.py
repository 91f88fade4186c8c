"""What every kernel shares: XLA's calling convention and its thread pool, in LLVM's own language.

The layouts are those of `xla/ffi/api/c_api.h` under `jax.ffi.include_dir()`.
"""

# What each kernel's module starts with. It goes on to define `@run`.
INTERFACE = """
%phase = type {ptr, i64, i1}  ; the function, its tasks, and whether to have no more tasks than threads
declare ptr @jaxgk_handle(ptr, ptr)
declare void @jaxgk_run_on_pool(ptr, ptr, ptr, i64)
declare void @jaxgk_ask_huge_pages(ptr, i64)
define ptr @handler(ptr %frame) {
  %error = call ptr @jaxgk_handle(ptr %frame, ptr @run)
  ret ptr %error
}
"""

LIBRARY = """
%list = type {i64, ptr, i64, ptr, ptr}
%frame = type {i64, ptr, ptr, ptr, i32, %list, %list}  ; size, extension, api, context, stage, arguments, results
%api = type {i64, ptr, {i64, ptr, i32, i32}, ptr, [13 x ptr]}
%phase = type {ptr, i64, i1}
%job = type {i64, i64, i64, ptr, ptr, i64, i64}  ; claimed, finished, holders, buffers, phases, tasks, threads
declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @sched_yield()
declare i32 @getpagesize()
declare i32 @madvise(ptr, i64, i32)

; Calls a function of XLA's interface with up to three arguments, and says whether it succeeded.
define internal i1 @call_xla(ptr %frame, i64 %function, i64 %size, ptr %first, ptr %second, ptr %third) {
  %arguments = alloca {i64, ptr, ptr, ptr, ptr}
  %a0 = insertvalue {i64, ptr, ptr, ptr, ptr} zeroinitializer, i64 %size, 0
  %a1 = insertvalue {i64, ptr, ptr, ptr, ptr} %a0, ptr %first, 2
  %a2 = insertvalue {i64, ptr, ptr, ptr, ptr} %a1, ptr %second, 3
  %a3 = insertvalue {i64, ptr, ptr, ptr, ptr} %a2, ptr %third, 4
  store {i64, ptr, ptr, ptr, ptr} %a3, ptr %arguments
  %api.at = getelementptr %frame, ptr %frame, i64 0, i32 2
  %api = load ptr, ptr %api.at
  %callee.at = getelementptr %api, ptr %api, i64 0, i32 4, i64 %function
  %callee = load ptr, ptr %callee.at
  %error = call ptr %callee(ptr %arguments)
  %is_destroy = icmp eq i64 %function, 2
  br i1 %is_destroy, label %succeeded, label %check
check:
  %ok = icmp eq ptr %error, null
  br i1 %ok, label %succeeded, label %failed
failed:
  call i1 @call_xla(ptr %frame, i64 2, i64 24, ptr %error, ptr null, ptr null)
  ret i1 false
succeeded:
  ret i1 true
}

define internal void @unpack(ptr %list, ptr %buffers) {
entry:
  %count.at = getelementptr %list, ptr %list, i64 0, i32 2
  %count = load i64, ptr %count.at
  %items.at = getelementptr %list, ptr %list, i64 0, i32 4
  %items = load ptr, ptr %items.at
  br label %head
head:
  %i = phi i64 [0, %entry], [%next, %body]
  %more = icmp slt i64 %i, %count
  br i1 %more, label %body, label %end
body:
  %item.at = getelementptr ptr, ptr %items, i64 %i
  %item = load ptr, ptr %item.at
  %data.at = getelementptr i8, ptr %item, i64 24
  %data = load ptr, ptr %data.at
  %slot = getelementptr ptr, ptr %buffers, i64 %i
  store ptr %data, ptr %slot
  %next = add i64 %i, 1
  br label %head
end:
  ret void
}

define ptr @jaxgk_handle(ptr %frame, ptr %run) {
entry:
  %extension.at = getelementptr %frame, ptr %frame, i64 0, i32 1
  %extension = load ptr, ptr %extension.at
  %is_plain = icmp eq ptr %extension, null
  br i1 %is_plain, label %execute, label %extended
extended:
  %kind.at = getelementptr i8, ptr %extension, i64 8
  %kind = load i32, ptr %kind.at
  %is_query = icmp eq i32 %kind, 1
  br i1 %is_query, label %describe, label %execute
describe:  ; version 0.3 of the interface, and no traits
  %metadata.at = getelementptr i8, ptr %extension, i64 24
  %metadata = load ptr, ptr %metadata.at
  %version = getelementptr i8, ptr %metadata, i64 24
  store [3 x i32] [i32 0, i32 3, i32 0], ptr %version
  ret ptr null
execute:
  %arguments = getelementptr %frame, ptr %frame, i64 0, i32 5
  %results = getelementptr %frame, ptr %frame, i64 0, i32 6
  %inputs.at = getelementptr %list, ptr %arguments, i64 0, i32 2
  %inputs = load i64, ptr %inputs.at
  %outputs.at = getelementptr %list, ptr %results, i64 0, i32 2
  %outputs = load i64, ptr %outputs.at
  %count = add i64 %inputs, %outputs
  %buffers = alloca ptr, i64 %count
  %rest = getelementptr ptr, ptr %buffers, i64 %inputs
  call void @unpack(ptr %arguments, ptr %buffers)
  call void @unpack(ptr %results, ptr %rest)
  call void %run(ptr %frame, ptr %buffers)
  ret ptr null
}

define internal i64 @tasks_of(ptr %phase, i64 %threads) {
  %entry = load %phase, ptr %phase
  %tasks = extractvalue %phase %entry, 1
  %is_capped = extractvalue %phase %entry, 2
  %capped = call i64 @llvm.smin.i64(i64 %tasks, i64 %threads)
  %count = select i1 %is_capped, i64 %capped, i64 %tasks
  ret i64 %count
}

; Tasks are claimed in order, so this only ever waits for tasks that are running: a busy pool cannot deadlock it.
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

define internal void @work(ptr %job) {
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
  %tasks = call i64 @tasks_of(ptr %phase, i64 %threads)
  %stop = add i64 %first, %tasks
  %later = getelementptr %phase, ptr %phase, i64 1
  %is_found = icmp slt i64 %ticket, %stop
  br i1 %is_found, label %run, label %find
run:
  call void @await(ptr %job, i64 %first)
  %function = load ptr, ptr %phase
  %task = sub i64 %ticket, %first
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
  call void @work(ptr %job)
  call void @release(ptr %job)
  ret void
}

define void @jaxgk_run_on_pool(ptr %frame, ptr %buffers, ptr %phases, i64 %count) {
entry:
  %threads.at = alloca i64
  %spare = alloca %job
  store i64 1, ptr %threads.at
  %context.at = getelementptr %frame, ptr %frame, i64 0, i32 3
  %context = load ptr, ptr %context.at
  call i1 @call_xla(ptr %frame, i64 12, i64 32, ptr %context, ptr %threads.at, ptr null)  ; fails without a pool
  %reported = load i64, ptr %threads.at
  %allocated = call ptr @malloc(i64 56)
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
  store %job %j4, ptr %job
  br label %head
head:
  %started = phi i64 [1, %start], [%started.next, %spawn], [%started.next, %refused]
  %wants_help = icmp slt i64 %started, %workers
  br i1 %wants_help, label %spawn, label %join
spawn:
  %is_scheduled = call i1 @call_xla(ptr %frame, i64 11, i64 40, ptr %context, ptr @help, ptr %job)
  %started.next = add i64 %started, 1
  br i1 %is_scheduled, label %head, label %refused
refused:
  call void @release(ptr %job)
  br label %head
join:
  call void @work(ptr %job)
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
