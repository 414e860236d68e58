package sites

import (
	"slices"
	"strings"

	"github.com/tidwall/gjson"
)

// object is a JSON object's members in their order, each with its own text. So an edit keeps the fields of any release.
type object []member

type member struct{ name, quoted, value string }

func objectOf(json string) (o object) {
	if parsed := gjson.Parse(json); parsed.IsObject() {
		for name, value := range parsed.ForEach {
			o = append(o, member{name.Str, name.Raw, value.Raw})
		}
	}
	return o
}

func (o object) index(name string) int {
	return slices.IndexFunc(o, func(m member) bool { return m.name == name })
}

// get returns "" for a member that is absent.
func (o object) get(name string) string {
	if i := o.index(name); i >= 0 {
		return o[i].value
	}
	return ""
}

// with replaces a member's value, or with "" removes the member. It adds none.
func (o object) with(name, value string) object {
	i := o.index(name)
	if i < 0 || value == "" {
		return o.without(name)
	}
	edited := slices.Clone(o)
	edited[i].value = value
	return edited
}

func (o object) without(names ...string) object {
	return slices.DeleteFunc(slices.Clone(o), func(m member) bool { return slices.Contains(names, m.name) })
}

func (o object) String() string {
	members := make([]string, len(o))
	for i, m := range o {
		members[i] = m.quoted + ":" + m.value
	}
	return "{" + strings.Join(members, ",") + "}"
}
