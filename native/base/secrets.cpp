#include "base/secrets.hpp"

#include <sys/random.h>

#include "base/status.hpp"

namespace ferry {

Token random_token() {
  Token token;
  while (getrandom(token.data(), token.size(), 0) != static_cast<ssize_t>(token.size())) {
    if (errno != EINTR) throw_errno("getrandom");
  }
  return token;
}

}  // namespace ferry
