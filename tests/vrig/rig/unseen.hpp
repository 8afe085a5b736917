#pragma once

// NOLINTBEGIN(readability-identifier-naming): ThreadSanitizer's own, which are null without it.
extern "C" {
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreSyncBegin(const char*, int);
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreSyncEnd(const char*, int);
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreWritesBegin(const char*, int);
[[gnu::weak, gnu::visibility("default")]] void AnnotateIgnoreWritesEnd(const char*, int);
}
// NOLINTEND(readability-identifier-naming)

namespace vrig {

/// Hides a scope from ThreadSanitizer. CUDA promises no order between the host threads that call
/// it, so the rig's lock must not seem to give one.
class Unseen {
public:
  Unseen() { call(AnnotateIgnoreSyncBegin, AnnotateIgnoreWritesBegin); }
  Unseen(const Unseen&) = delete;
  Unseen& operator=(const Unseen&) = delete;
  ~Unseen() { call(AnnotateIgnoreWritesEnd, AnnotateIgnoreSyncEnd); }

private:
  using Annotation = void (*)(const char*, int);

  static void call(Annotation first, Annotation second) {
    if (!first) return;
    first(__FILE__, __LINE__);
    second(__FILE__, __LINE__);
  }
};

} // namespace vrig
