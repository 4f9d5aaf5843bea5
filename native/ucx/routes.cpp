#include "ucx/routes.hpp"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <span>

#include "memory/copy.hpp"

namespace ferry::ucx {
namespace {

void overwrite(void** slot, void* value) {
  if (guarded_copy(slot, &value, sizeof value) == sizeof value) return;
  uintptr_t size = getpagesize();
  void* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(slot) & ~(size - 1));
  if (mprotect(page, size, PROT_READ | PROT_WRITE) != 0) throw_errno("mprotect");
  *slot = value;
  mprotect(page, size, PROT_READ);
}

void reroute_library_of(void* symbol, const Routes& routes) {
  Dl_info ignored;
  link_map* library = nullptr;
  if (dladdr1(symbol, &ignored, reinterpret_cast<void**>(&library), RTLD_DL_LINKMAP) == 0) return;
  std::map<Elf64_Sxword, uintptr_t> entries;
  for (const Elf64_Dyn* entry = library->l_ld; entry->d_tag != DT_NULL; ++entry)
    entries[entry->d_tag] = entry->d_un.d_ptr;
  // On some processors the loader leaves these relative.
  auto at = [&](int tag) {
    return entries[tag] + (entries[tag] < library->l_addr ? library->l_addr : 0);
  };
  auto* symbols = reinterpret_cast<const Elf64_Sym*>(at(DT_SYMTAB));
  auto* names = reinterpret_cast<const char*>(at(DT_STRTAB));
  for (auto [table, size] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    std::span relocations(reinterpret_cast<const Elf64_Rela*>(at(table)),
                          entries[size] / sizeof(Elf64_Rela));
    for (const Elf64_Rela& relocation : relocations) {
      auto route = routes.find(names + symbols[ELF64_R_SYM(relocation.r_info)].st_name);
      if (route == routes.end()) continue;
      overwrite(reinterpret_cast<void**>(library->l_addr + relocation.r_offset), route->second);
    }
  }
}

}  // namespace

void reroute(void* libucp, const Routes& routes) {
  for (const char* symbol : {"ucp_cleanup", "uct_md_close", "ucs_status_string"})
    reroute_library_of(dlsym(libucp, symbol), routes);
}

}  // namespace ferry::ucx
