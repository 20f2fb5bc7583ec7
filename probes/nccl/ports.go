package nccl

import (
	"slices"
	"strings"
)

// verbsNetworks are the values of NCCL_NET, in lower case, with which NCCL picks ports by NCCL_IB_HCA.
// The plugins of HPC-X add a version to their names.
var verbsNetworks = []string{"ib", "gib", "ucx"}

// ExcludingVariable names the variable that keeps NCCL off an InfiniBand port such as "mlx5_0:1". It returns ""
// if NCCL may use the port.
func (s Settings) ExcludingVariable(port string) (variable string) {
	network := strings.ToLower(s["NCCL_NET"])
	usesVerbs := network == "" || slices.ContainsFunc(verbsNetworks, func(name string) bool {
		return strings.HasPrefix(network, name)
	})
	switch {
	case parseInteger(s["NCCL_IB_DISABLE"]) != 0:
		return "NCCL_IB_DISABLE"
	case !usesVerbs:
		return "NCCL_NET"
	case !hcaListSelects(s["NCCL_IB_HCA"], port):
		return "NCCL_IB_HCA"
	}
	return ""
}

// hcaListSelects applies a value of NCCL_IB_HCA, which is a list of ADAPTER[:PORT]. Each ADAPTER is a prefix,
// unless the list starts with "=". A leading "^" makes the list name the ports to exclude.
func hcaListSelects(list, port string) bool {
	list, inverted := strings.CutPrefix(list, "^")
	list, exact := strings.CutPrefix(list, "=")
	adapter, number, _ := strings.Cut(port, ":")
	entries := strings.FieldsFunc(list, func(r rune) bool { return r == ',' })
	listed := len(entries) == 0
	for _, entry := range entries {
		fields := strings.Split(entry, ":")
		sameAdapter := adapter == fields[0] || !exact && fields[0] != "" && strings.HasPrefix(adapter, fields[0])
		samePort := len(fields) == 1 || fields[1] == "" || parseInteger(fields[1]) == parseInteger(number)
		listed = listed || sameAdapter && samePort
	}
	return listed != inverted
}
