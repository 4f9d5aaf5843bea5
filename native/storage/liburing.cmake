# liburing is optional: without it, files go through a thread pool and say so. It is linked
# statically where it can be, so that a wheel also runs on machines that lack it.
option(FERRY_LIBURING "Use liburing if it is installed" ON)

if(FERRY_LIBURING)
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_FLAGS -fPIC)
  set(CMAKE_REQUIRED_LINK_OPTIONS -shared)
  set(CMAKE_REQUIRED_QUIET ON)
  foreach(candidate -l:liburing.a -luring)
    set(CMAKE_REQUIRED_LIBRARIES ${candidate})
    # Asked anew each time, so that a later installation of the library is noticed.
    unset(liburing_links CACHE)
    check_cxx_source_compiles("#include <liburing.h>
      int main() { io_uring ring; io_uring_queue_init(1, &ring, 0); return io_uring_submit(&ring); }"
      liburing_links)
    if(liburing_links)
      set(liburing ${candidate})
      break()
    endif()
  endforeach()
endif()

if(liburing)
  message(STATUS "Files will use io_uring (${liburing})")
  target_link_libraries(_native PRIVATE ${liburing})
  target_link_options(_native PRIVATE LINKER:--exclude-libs,liburing.a)
  set_property(SOURCE native/storage/ring.cpp APPEND PROPERTY COMPILE_DEFINITIONS FERRY_HAS_LIBURING)
else()
  message(STATUS "Building without liburing: files will use a thread pool")
endif()
