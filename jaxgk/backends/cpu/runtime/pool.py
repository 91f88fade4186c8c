"""What kernels call: XLA's thread pool and huge pages, in LLVM's own language. It goes with `handler.LIBRARY`.

The thread that XLA called leads. It shares out one phase at a time, takes tasks itself, and only ever waits for tasks
that are running, so a busy pool cannot deadlock it. Helpers stay a moment for the next phase, and then leave.
"""

from jaxgk.backends.cpu.host import Host

EXPORTS = ("jaxgk_share", "jaxgk_dismiss", "jaxgk_bring_home", "jaxgk_ask_huge_pages")
# What each kernel's module starts with.
INTERFACE = """
declare void @jaxgk_share(ptr, ptr, ptr, ptr, i64, i1)
declare void @jaxgk_dismiss(ptr)
declare ptr @jaxgk_call_python(i32, ptr)
declare void @jaxgk_bring_home(ptr, ptr, ptr, i64)
declare void @jaxgk_ask_huge_pages(ptr, i64)
"""

_LIBRARY = """
; 0 tickets left, or -1 once dismissed; 1 tasks unfinished; 2 a bit for each task taken; 3 the phase's function;
; 4 its buffers; 5 its tasks; 6 threads; 7 a bit for each helper's seat that is taken; 8 holders.
%team = type {i64, i64, i64, ptr, ptr, i64, i64, i64, i64}
declare ptr @aligned_alloc(i64, i64)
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

; One turn of a wait. After the first few microseconds it offers the core to any thread that has work.
define internal void @idle(i64 %turn) {
entry:
  %is_early = icmp slt i64 %turn, 128
  br i1 %is_early, label %pause, label %yield
pause:
  PAUSE
  ret void
yield:
  call i32 @sched_yield()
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

; Runs one task, if there is a ticket left, and says how many there were.
define internal i64 @work(ptr %team, i64 %worker) {
entry:
  %seen = load atomic i64, ptr %team monotonic, align 8
  br label %check
check:
  %left = phi i64 [%seen, %entry], [%now, %draw]
  %has_ticket = icmp sgt i64 %left, 0
  br i1 %has_ticket, label %draw, label %end
draw:
  %fewer = sub i64 %left, 1
  %outcome = cmpxchg ptr %team, i64 %left, i64 %fewer acquire monotonic
  %now = extractvalue {i64, i1} %outcome, 0
  %is_drawn = extractvalue {i64, i1} %outcome, 1
  br i1 %is_drawn, label %run, label %check
run:
  %phase.at = getelementptr %team, ptr %team, i64 0, i32 3
  %phase = load {ptr, ptr, i64, i64}, ptr %phase.at
  %function = extractvalue {ptr, ptr, i64, i64} %phase, 0
  %buffers = extractvalue {ptr, ptr, i64, i64} %phase, 1
  %tasks = extractvalue {ptr, ptr, i64, i64} %phase, 2
  %threads = extractvalue {ptr, ptr, i64, i64} %phase, 3
  %taken.at = getelementptr %team, ptr %team, i64 0, i32 2
  %task = call i64 @take_task(ptr %taken.at, i64 %tasks, i64 %worker, i64 %threads)
  call void %function(ptr %buffers, i64 %task, i64 %tasks)
  %unfinished.at = getelementptr %team, ptr %team, i64 0, i32 1
  atomicrmw sub ptr %unfinished.at, i64 1 release
  br label %end
end:
  ret i64 %left
}

; A helper may start after the call has returned, so the team is on the heap and its last holder frees it.
define internal void @release(ptr %team) {
  %holders.at = getelementptr %team, ptr %team, i64 0, i32 8
  %holders = atomicrmw sub ptr %holders.at, i64 1 acq_rel
  %is_last = icmp eq i64 %holders, 1
  %garbage = select i1 %is_last, ptr %team, ptr null
  call void @free(ptr %garbage)
  ret void
}

define internal void @leave(ptr %team, i64 %seat) {
  %bit = shl i64 1, %seat
  %seats.at = getelementptr %team, ptr %team, i64 0, i32 7
  atomicrmw xor ptr %seats.at, i64 %bit monotonic
  call void @release(ptr %team)
  ret void
}

; The team is aligned to 128 bytes, and the low bits of its address carry the helper's seat.
define internal void @help(ptr %invitation) {
entry:
  %team = call ptr @llvm.ptrmask.p0.i64(ptr %invitation, i64 -128)
  %address = ptrtoint ptr %invitation to i64
  %seat = and i64 %address, 127
  br label %look
look:
  %turn = phi i64 [0, %entry], [0, %look], [%next, %wait]
  %left = call i64 @work(ptr %team, i64 %seat)
  %has_worked = icmp sgt i64 %left, 0
  br i1 %has_worked, label %look, label %decide
decide:
  %is_open = icmp eq i64 %left, 0
  %is_patient = icmp slt i64 %turn, 256
  %stays = and i1 %is_open, %is_patient
  br i1 %stays, label %wait, label %end
wait:
  call void @idle(i64 %turn)
  %next = add i64 %turn, 1
  br label %look
end:
  call void @leave(ptr %team, i64 %seat)
  ret void
}

define internal ptr @team_in(ptr %frame, ptr %slot) {
entry:
  %threads.at = alloca i64
  %known = load ptr, ptr %slot
  %is_first = icmp eq ptr %known, null
  br i1 %is_first, label %allocate, label %end
allocate:
  %new = call ptr @aligned_alloc(i64 128, i64 128)
  %is_refused = icmp eq ptr %new, null
  br i1 %is_refused, label %end, label %fill
fill:
  store i64 1, ptr %threads.at
  call i1 @call_pool(ptr %frame, i64 12, i64 32, ptr %threads.at, ptr null)  ; fails without a pool
  %reported = load i64, ptr %threads.at
  %threads = call i64 @llvm.smax.i64(i64 %reported, i64 1)
  %filled = insertvalue %team {i64 0, i64 0, i64 0, ptr null, ptr null, i64 0, i64 0, i64 1, i64 1}, i64 %threads, 6
  store %team %filled, ptr %new
  store ptr %new, ptr %slot
  br label %end
end:
  %found = phi ptr [%known, %entry], [null, %allocate], [%new, %fill]
  ret ptr %found
}

; Fills the first %workers seats. The leader has seat 0.
define internal void @invite(ptr %frame, ptr %team, i64 %workers) {
entry:
  %seats.at = getelementptr %team, ptr %team, i64 0, i32 7
  %holders.at = getelementptr %team, ptr %team, i64 0, i32 8
  br label %look
look:
  %seats = load atomic i64, ptr %seats.at monotonic, align 8
  %free = xor i64 %seats, -1
  %seat = call i64 @llvm.cttz.i64(i64 %free, i1 0)
  %is_wanted = icmp slt i64 %seat, %workers
  br i1 %is_wanted, label %ask, label %end
ask:
  %bit = shl i64 1, %seat
  atomicrmw or ptr %seats.at, i64 %bit monotonic
  atomicrmw add ptr %holders.at, i64 1 monotonic
  %invitation = getelementptr i8, ptr %team, i64 %seat
  %is_scheduled = call i1 @call_pool(ptr %frame, i64 11, i64 40, ptr @help, ptr %invitation)
  %left = load atomic i64, ptr %team monotonic, align 8
  %has_work = icmp sgt i64 %left, 0
  br i1 %is_scheduled, label %again, label %refused
again:
  br i1 %has_work, label %look, label %end
refused:
  call void @leave(ptr %team, i64 %seat)
  br label %end
end:
  ret void
}

; Runs all the tasks of a phase. One that %is_capped gets no more tasks than threads.
define void @jaxgk_share(ptr %frame, ptr %slot, ptr %function, ptr %buffers, i64 %most, i1 %is_capped) {
entry:
  %spare = alloca %team
  store %team {i64 0, i64 0, i64 0, ptr null, ptr null, i64 0, i64 1, i64 1, i64 1}, ptr %spare
  %allocated = call ptr @team_in(ptr %frame, ptr %slot)
  %is_alone = icmp eq ptr %allocated, null
  %team = select i1 %is_alone, ptr %spare, ptr %allocated
  %threads.at = getelementptr %team, ptr %team, i64 0, i32 6
  %threads = load i64, ptr %threads.at
  %workers = call i64 @llvm.smin.i64(i64 %most, i64 %threads)
  %tasks = select i1 %is_capped, i64 %workers, i64 %most
  %p0 = insertvalue {i64, i64, ptr, ptr, i64} zeroinitializer, i64 %tasks, 0
  %p1 = insertvalue {i64, i64, ptr, ptr, i64} %p0, ptr %function, 2
  %p2 = insertvalue {i64, i64, ptr, ptr, i64} %p1, ptr %buffers, 3
  %p3 = insertvalue {i64, i64, ptr, ptr, i64} %p2, i64 %tasks, 4
  %unfinished.at = getelementptr %team, ptr %team, i64 0, i32 1
  store {i64, i64, ptr, ptr, i64} %p3, ptr %unfinished.at
  store atomic i64 %tasks, ptr %team release, align 8
  call void @invite(ptr %frame, ptr %team, i64 %workers)
  br label %take
take:
  %left = call i64 @work(ptr %team, i64 0)
  %has_more = icmp sgt i64 %left, 1
  br i1 %has_more, label %take, label %check
check:
  %turn = phi i64 [0, %take], [%next, %wait]
  %unfinished = load atomic i64, ptr %unfinished.at acquire, align 8
  %is_done = icmp eq i64 %unfinished, 0
  br i1 %is_done, label %end, label %wait
wait:
  call void @idle(i64 %turn)
  %next = add i64 %turn, 1
  br label %check
end:
  ret void
}

define void @jaxgk_dismiss(ptr %slot) {
entry:
  %team = load ptr, ptr %slot
  %is_none = icmp eq ptr %team, null
  br i1 %is_none, label %end, label %close
close:
  store atomic i64 -1, ptr %team monotonic, align 8
  call void @release(ptr %team)
  br label %end
end:
  ret void
}

; Buffers have swapped their pointers, which are in %cells. Gives one its %own memory back, and its contents with it.
define void @jaxgk_bring_home(ptr %cells, ptr %cell, ptr %own, i64 %size) {
entry:
  %spare = alloca [4096 x i8], align 64
  %other = load ptr, ptr %cell
  %is_home = icmp eq ptr %other, %own
  br i1 %is_home, label %end, label %find
find:
  %holder = phi ptr [%cells, %entry], [%following, %find]
  %following = getelementptr ptr, ptr %holder, i64 1
  %held = load ptr, ptr %holder
  %is_found = icmp eq ptr %held, %own
  br i1 %is_found, label %exchange, label %find
exchange:
  %done = phi i64 [0, %find], [%next, %exchange]
  %left = sub i64 %size, %done
  %piece = call i64 @llvm.smin.i64(i64 %left, i64 4096)
  %here = getelementptr i8, ptr %own, i64 %done
  %there = getelementptr i8, ptr %other, i64 %done
  call void @llvm.memcpy.p0.p0.i64(ptr %spare, ptr %here, i64 %piece, i1 0)
  call void @llvm.memcpy.p0.p0.i64(ptr %here, ptr %there, i64 %piece, i1 0)
  call void @llvm.memcpy.p0.p0.i64(ptr %there, ptr %spare, i64 %piece, i1 0)
  %next = add i64 %done, %piece
  %has_more = icmp slt i64 %next, %size
  br i1 %has_more, label %exchange, label %record
record:
  store ptr %other, ptr %holder
  store ptr %own, ptr %cell
  br label %end
end:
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


def library(host: Host) -> str:
    pause = "call void @llvm.x86.sse2.pause()" if host.is_x86 else "call void @llvm.aarch64.isb(i32 15)"
    return _LIBRARY.replace("PAUSE", pause)
