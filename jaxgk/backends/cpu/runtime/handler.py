"""The one foreign function that XLA knows, in LLVM's own language. It finds each kernel by name.

XLA can never forget a function, but it does destroy the state that one gives it, with the executable. That state is
the kernel's `Entry`, which so counts the executables that can still run it.
The layouts are those of `xla/ffi/api/c_api.h` under `jax.ffi.include_dir()`.
"""

import ctypes

EXPORTS = ("instantiate", "execute", "type_id", "type_info", "publish", "retire", "revive")
NAME_BYTES = 32


class Entry(ctypes.Structure):
    """A link of the list of kernels. Links are reused and never freed, so the list can be read with no lock."""

    _fields_ = (
        ("next", ctypes.c_void_p),
        ("users", ctypes.c_int64),  # far below zero once retired
        ("run", ctypes.c_void_p),
        ("name", ctypes.c_char * NAME_BYTES),
    )


_MISSING = "This executable needs a jaxgk kernel that is not loaded. Lower the function again in this process."

LIBRARY = (
    f'@missing = internal constant [{len(_MISSING) + 1} x i8] c"{_MISSING}\\00"'
    + """
%list = type {i64, ptr, i64, ptr, ptr}
%attributes = type {i64, ptr, i64, ptr, ptr, ptr}
%frame = type {i64, ptr, ptr, ptr, i32, %list, %list, %attributes}  ; size, extension, api, context, stage, ...
%api = type {i64, ptr, {i64, ptr, i32, i32}, ptr, [13 x ptr]}
%state = type {i64, ptr, ptr, i32, ptr, ptr}  ; size, extension, context, stage, type, the state itself
%entry = type {ptr, i64, ptr}  ; and then its name
@entries = internal global ptr null
@type_id = global i64 0
@type_info = global {i64, ptr, ptr} {i64 24, ptr null, ptr @let_go}

define internal ptr @call_xla(ptr %frame, i64 %function, ptr %arguments) {
  %api.at = getelementptr %frame, ptr %frame, i64 0, i32 2
  %api = load ptr, ptr %api.at
  %callee.at = getelementptr %api, ptr %api, i64 0, i32 4, i64 %function
  %callee = load ptr, ptr %callee.at
  %error = call ptr %callee(ptr %arguments)
  ret ptr %error
}

define internal ptr @context_of(ptr %frame) {
  %context.at = getelementptr %frame, ptr %frame, i64 0, i32 3
  %context = load ptr, ptr %context.at
  ret ptr %context
}

; Sets (function 7) or gets (function 8) the state, through %place.
define internal ptr @exchange_state(ptr %frame, i64 %function, ptr %place) {
  %arguments = alloca %state
  %context = call ptr @context_of(ptr %frame)
  %given = load ptr, ptr %place
  %a0 = insertvalue %state {i64 48, ptr null, ptr null, i32 0, ptr @type_id, ptr null}, ptr %context, 2
  %a1 = insertvalue %state %a0, ptr %given, 5
  store %state %a1, ptr %arguments
  %error = call ptr @call_xla(ptr %frame, i64 %function, ptr %arguments)
  %got.at = getelementptr %state, ptr %arguments, i64 0, i32 5
  %got = load ptr, ptr %got.at
  store ptr %got, ptr %place
  ret ptr %error
}

; Whether the call only asks what the function is, in which case this answers.
define internal i1 @describes(ptr %frame) {
start:
  %extension.at = getelementptr %frame, ptr %frame, i64 0, i32 1
  %extension = load ptr, ptr %extension.at
  %is_plain = icmp eq ptr %extension, null
  br i1 %is_plain, label %no, label %extended
extended:
  %kind.at = getelementptr i8, ptr %extension, i64 8
  %kind = load i32, ptr %kind.at
  %is_query = icmp eq i32 %kind, 1
  br i1 %is_query, label %describe, label %no
describe:
  %metadata.at = getelementptr i8, ptr %extension, i64 24
  %metadata = load ptr, ptr %metadata.at
  %version = getelementptr i8, ptr %metadata, i64 24
  %type = load i64, ptr @type_id
  %answer = insertvalue {i32, i32, i32, i64} {i32 0, i32 3, i32 0, i64 0}, i64 %type, 3  ; version 0.3, no traits
  store {i32, i32, i32, i64} %answer, ptr %version
  ret i1 true
no:
  ret i1 false
}

define void @publish(ptr %new) {
  %first = load ptr, ptr @entries
  store ptr %first, ptr %new
  store atomic ptr %new, ptr @entries release, align 8
  ret void
}

define internal i64 @add_users(ptr %entry, i64 %count) {
  %users.at = getelementptr %entry, ptr %entry, i64 0, i32 1
  %before = atomicrmw add ptr %users.at, i64 %count acq_rel
  ret i64 %before
}

define internal void @let_go(ptr %entry) {
  call i64 @add_users(ptr %entry, i64 -1)
  ret void
}

; Succeeds only if no executable has the entry, and then none can get it.
define i32 @retire(ptr %entry) {
  %users.at = getelementptr %entry, ptr %entry, i64 0, i32 1
  %outcome = cmpxchg ptr %users.at, i64 0, i64 -1000000000000 acq_rel monotonic
  %is_retired = extractvalue {i64, i1} %outcome, 1
  %answer = zext i1 %is_retired to i32
  ret i32 %answer
}

define void @revive(ptr %entry) {
  call i64 @add_users(ptr %entry, i64 1000000000000)
  ret void
}

define internal i1 @is_named(ptr %entry, i256 %wanted) {
  %name.at = getelementptr i8, ptr %entry, i64 24
  %name = load volatile i256, ptr %name.at, align 8
  %is_same = icmp eq i256 %name, %wanted
  ret i1 %is_same
}

define ptr @instantiate(ptr %frame) {
start:
  %place = alloca ptr
  %arguments = alloca {i64, ptr, ptr, i32}
  %is_query = call i1 @describes(ptr %frame)
  br i1 %is_query, label %done, label %read_name
done:
  ret ptr null
read_name:
  %values.at = getelementptr %frame, ptr %frame, i64 0, i32 7, i32 5
  %values = load ptr, ptr %values.at
  %span = load ptr, ptr %values
  %text = load ptr, ptr %span
  %name = load i256, ptr %text, align 1
  br label %next
next:
  %link = phi ptr [@entries, %read_name], [%entry, %compare], [%entry, %lost]
  %entry = load atomic ptr, ptr %link acquire, align 8
  %is_end = icmp eq ptr %entry, null
  br i1 %is_end, label %missing, label %compare
compare:
  %is_match = call i1 @is_named(ptr %entry, i256 %name)
  br i1 %is_match, label %claim, label %next
claim:
  %users = call i64 @add_users(ptr %entry, i64 1)
  %is_live = icmp sge i64 %users, 0
  %is_still = call i1 @is_named(ptr %entry, i256 %name)
  %is_ours = and i1 %is_live, %is_still
  br i1 %is_ours, label %found, label %lost
lost:
  call void @let_go(ptr %entry)
  br label %next
found:
  store ptr %entry, ptr %place
  %error = call ptr @exchange_state(ptr %frame, i64 7, ptr %place)
  ret ptr %error
missing:
  store {i64, ptr, ptr, i32} {i64 28, ptr null, ptr @missing, i32 5}, ptr %arguments
  %not_found = call ptr @call_xla(ptr %frame, i64 0, ptr %arguments)
  ret ptr %not_found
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

define ptr @execute(ptr %frame) {
start:
  %error.at = alloca {i64, ptr, ptr, i32}
  %place = alloca ptr
  %is_query = call i1 @describes(ptr %frame)
  br i1 %is_query, label %done, label %find
find:
  store ptr null, ptr %place
  %error = call ptr @exchange_state(ptr %frame, i64 8, ptr %place)
  %is_found = icmp eq ptr %error, null
  br i1 %is_found, label %call, label %done
call:
  %entry = load ptr, ptr %place
  %run.at = getelementptr %entry, ptr %entry, i64 0, i32 2
  %run = load ptr, ptr %run.at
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
  %message = call ptr %run(ptr %frame, ptr %buffers)
  %is_done = icmp eq ptr %message, null
  br i1 %is_done, label %done, label %failed
failed:
  %report = insertvalue {i64, ptr, ptr, i32} {i64 28, ptr null, ptr null, i32 13}, ptr %message, 2  ; an internal error
  store {i64, ptr, ptr, i32} %report, ptr %error.at
  %failure = call ptr @call_xla(ptr %frame, i64 0, ptr %error.at)
  br label %done
done:
  %outcome = phi ptr [null, %start], [%error, %find], [null, %call], [%failure, %failed]
  ret ptr %outcome
}
"""
)
