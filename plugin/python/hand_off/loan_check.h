// Finds a write to host memory that is on loan, for XLA_BRIDGE_CHECK_LOANS.

#ifndef PLUGIN_PYTHON_HAND_OFF_LOAN_CHECK_H_
#define PLUGIN_PYTHON_HAND_OFF_LOAN_CHECK_H_

#include <nanobind/nanobind.h>

namespace xla_bridge {

void BindLoanCheck(nanobind::module_& m);

}  // namespace xla_bridge

#endif  // PLUGIN_PYTHON_HAND_OFF_LOAN_CHECK_H_
