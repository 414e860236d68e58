package protocol

import "errors"

// Frame is one of this package's frame types, by pointer.
type Frame interface{ tag() byte }

// Scope names a set of objects. Empty strings do not restrict.
type Scope struct {
	Group     string `cbor:"1,keyasint,omitempty" json:"group,omitempty"`
	Version   string `cbor:"2,keyasint,omitempty" json:"version"`
	Resource  string `cbor:"3,keyasint,omitempty" json:"resource"`
	Namespace string `cbor:"4,keyasint,omitempty" json:"namespace,omitempty"`
	Labels    string `cbor:"5,keyasint,omitempty" json:"labels,omitempty"`
	Fields    string `cbor:"6,keyasint,omitempty" json:"fields,omitempty"`
}

// Subscribe opens a view's stream and says what the node holds of it.
type Subscribe struct {
	Scope Scope `cbor:"1,keyasint"`
	// Grant comes from a Verdict whose scope contains this one.
	Grant []byte `cbor:"2,keyasint"`
	// Version and Digest describe the committed view. Version is 0 if there is none.
	Version uint64 `cbor:"3,keyasint,omitempty"`
	Digest  Digest `cbor:"4,keyasint"`
	// Floor is a version that the node knows the resource to have reached.
	Floor uint64 `cbor:"5,keyasint,omitempty"`
	// Resource is the Sum of the Resource frame that the node has.
	Resource uint64 `cbor:"6,keyasint,omitempty"`
	// Compare says that the node has objects, committed or not, that need not travel again.
	Compare bool `cbor:"7,keyasint,omitempty"`
	// Once says that the node will cancel at Live.
	Once bool `cbor:"8,keyasint,omitempty"`
	// Metadata asks for each object's type and metadata alone.
	Metadata bool `cbor:"9,keyasint,omitempty"`
	// OfferFrom, in KiB of JSON, is the size from which the cloud sends an Offer before a snapshot's objects. 0 means never.
	OfferFrom uint32 `cbor:"10,keyasint,omitempty"`
	// MaxReplay, in KiB on the link, is the most that the node takes as missed events in place of a snapshot. 0 leaves that to the cloud.
	MaxReplay uint32 `cbor:"11,keyasint,omitempty"`
	// Present asks for a state no older than the apiserver's is now, where the node cannot name a Floor.
	Present bool `cbor:"12,keyasint,omitempty"`
	// Patient says that the node understands Unsynced, and keeps the stream open through it.
	Patient bool `cbor:"13,keyasint,omitempty"`
	// Warnings says that the node keeps a Resource's Warnings, so that they count in its Sum.
	Warnings bool `cbor:"14,keyasint,omitempty"`
	// Abridged says that of Digest only the Hash is given. The answers may then have Same in place of that digest.
	Abridged bool `cbor:"15,keyasint,omitempty"`
	// Siblings says that the node takes a Patch with Sibling.
	Siblings bool `cbor:"16,keyasint,omitempty"`
}

// Resource describes the resource that a view belongs to.
type Resource struct {
	Kind       string `cbor:"1,keyasint" json:"kind"`
	ListKind   string `cbor:"2,keyasint" json:"listKind"`
	Namespaced bool   `cbor:"3,keyasint,omitempty" json:"namespaced,omitempty"`
	// Custom marks a custom resource, which the apiserver encodes differently.
	Custom bool `cbor:"4,keyasint,omitempty" json:"custom,omitempty"`
	// Fields are the selectable fields besides metadata.name.
	Fields []Field `cbor:"5,keyasint,omitempty" json:"fields,omitempty"`
	// Columns are a custom resource's printer columns.
	Columns []Column `cbor:"6,keyasint,omitempty" json:"columns,omitempty"`
	// Warnings are the Warning headers that the apiserver adds to each read, as for a deprecated version.
	Warnings []string `cbor:"7,keyasint,omitempty" json:"warnings,omitempty"`
}

// Column is a printer column, with the JSON names that it has in a CRD.
type Column struct {
	Name        string `cbor:"1,keyasint" json:"name"`
	Type        string `cbor:"2,keyasint" json:"type"`
	Format      string `cbor:"3,keyasint,omitempty" json:"format,omitempty"`
	Description string `cbor:"4,keyasint,omitempty" json:"description,omitempty"`
	Priority    int32  `cbor:"5,keyasint,omitempty" json:"priority,omitempty"`
	JSONPath    string `cbor:"6,keyasint" json:"jsonPath"`
}

// Field says how to read a field selector's value from an object.
type Field struct {
	Name string `cbor:"1,keyasint" json:"name"`
	// Paths are dotted. The first that has a non-empty value counts, else Default.
	Paths   []string `cbor:"2,keyasint,omitempty" json:"paths,omitempty"`
	Default string   `cbor:"3,keyasint,omitempty" json:"default,omitempty"`
}

// Snapshot begins a catch-up by difference.
type Snapshot struct {
	// Compare asks for a Want. Without it, every object follows.
	Compare bool `cbor:"1,keyasint,omitempty"`
	// Runs are the hashes of the snapshot's runs of objects.
	Runs Hashes `cbor:"2,keyasint,omitempty"`
}

// Want answers Snapshot.
type Want struct {
	// Runs has bit i%8 of byte i/8 set if the node lacks run i.
	Runs []byte `cbor:"1,keyasint,omitempty"`
	// Have lists the node's objects that lie in none of the snapshot's runs.
	Have Hashes `cbor:"2,keyasint,omitempty"`
}

// Offer says what the rest of a snapshot would bring. The node answers with Accept or Cancel.
type Offer struct {
	// Objects and Bytes count what the node lacks, as JSON.
	Objects uint64 `cbor:"1,keyasint"`
	Bytes   uint64 `cbor:"2,keyasint"`
	// Cost is the most that they take on the link. Up to 256 KiB it is exact.
	Cost uint64 `cbor:"3,keyasint"`
	// Total counts all objects of the snapshot.
	Total uint64 `cbor:"4,keyasint"`
}

// Accept asks for what was offered.
type Accept struct{}

// Chunk carries objects of a snapshot, as JSON.
type Chunk struct {
	Objects [][]byte `cbor:"1,keyasint"`
}

// Commit moves a view to Version without the events on the way. A Version below
// the node's means that the cluster was restored.
type Commit struct {
	Version uint64 `cbor:"1,keyasint"`
	Digest  Digest `cbor:"2,keyasint"`
	// Drop is the part of Want.Have that the snapshot lacks.
	Drop Hashes `cbor:"3,keyasint,omitempty"`
	// Lag is as in Live, for the moment at which the snapshot was taken.
	Lag uint32 `cbor:"4,keyasint,omitempty"`
	// Same is as in Live.
	Same bool `cbor:"5,keyasint,omitempty"`
}

// Live says that the view is current at Version, and has this digest there.
type Live struct {
	Version uint64 `cbor:"1,keyasint"`
	Digest  Digest `cbor:"2,keyasint"`
	// Lag, if not 0, says that the cloud's own watch was last known to be current so many
	// seconds ago. That comes unasked, and holds until a Live without it.
	Lag uint32 `cbor:"3,keyasint,omitempty"`
	// Same says that Digest is left out, as it is the one that the Subscribe has abridged.
	Same bool `cbor:"4,keyasint,omitempty"`
}

// Unsynced says that the cloud cannot keep the view current for now, though the apiserver may
// still answer its readers. The stream stays open, and a Live ends this.
type Unsynced struct {
	Cause string `cbor:"1,keyasint"`
	// Brief says that the cloud expects to go on soon, so that open watches need not turn to the apiserver.
	Brief bool `cbor:"2,keyasint,omitempty"`
}

// Error returns the cause.
func (u *Unsynced) Error() string { return u.Cause }

// Put adds or replaces an object.
type Put struct {
	Object []byte `cbor:"1,keyasint"`
}

// Patch changes an object that the node holds.
type Patch struct {
	Key   string `cbor:"1,keyasint"`
	Delta []byte `cbor:"2,keyasint"`
	// Check is the low half of the result's hash.
	Check uint32 `cbor:"3,keyasint"`
	// Sibling is the name of another object in the view, and in the same namespace. The Delta's base
	// is then the object followed by that one. If the object is new to the view, it is that one alone.
	Sibling string `cbor:"4,keyasint,omitempty"`
}

// Remove says that an object was deleted or left the scope.
type Remove struct {
	Key     string `cbor:"1,keyasint"`
	Version uint64 `cbor:"2,keyasint"`
	// More says that further removals may share this version. The next frame that is not one of them ends them.
	More bool `cbor:"3,keyasint,omitempty"`
}

// Progress says that the view has had every change up to Version.
type Progress struct {
	Version uint64 `cbor:"1,keyasint"`
}

// Poll asks for another Live on a live view's stream, and for a newer state on an unsynced one's.
type Poll struct{}

// Confirm has the cloud ask the apiserver for the present state of a scope.
type Confirm struct {
	Scope Scope  `cbor:"1,keyasint"`
	Grant []byte `cbor:"2,keyasint"`
}

// Confirmed answers Confirm. The node's live views are told when they are as far as Version.
type Confirmed struct {
	// Version is one at which a view has that state, or a later one.
	Version uint64 `cbor:"1,keyasint"`
	// Empty says that the scope has no object.
	Empty bool `cbor:"2,keyasint,omitempty"`
}

// Review asks who a token belongs to and, if Verb is set, whether they may read Scope.
type Review struct {
	Token string `cbor:"1,keyasint,omitempty"`
	// AsNode asks about the node itself instead of a token.
	AsNode bool   `cbor:"2,keyasint,omitempty"`
	Verb   string `cbor:"3,keyasint,omitempty"`
	Scope  Scope  `cbor:"4,keyasint"`
	// Follow asks the cloud to go on reviewing the token, and to refuse the stream when the apiserver does.
	Follow bool `cbor:"5,keyasint,omitempty"`
	// Stranger says that nothing speaks for the token. Its review takes no turn from others.
	Stranger bool `cbor:"6,keyasint,omitempty"`
}

// Verdict answers Review.
type Verdict struct {
	// User is empty if the apiserver does not take the token.
	User string `cbor:"1,keyasint,omitempty"`
	// Identity is equal for two credentials if the apiserver sees the same user, groups and extras in them.
	Identity []byte `cbor:"2,keyasint,omitempty"`
	// Verbs are those of get, list and watch that the user has on Scope. None means no.
	Verbs []string `cbor:"3,keyasint,omitempty"`
	// Scope is the one asked for, or a wider one in which the user has the verb and may list.
	Scope Scope `cbor:"4,keyasint"`
	// Grant is opaque to the node, and of use to this node alone.
	Grant []byte `cbor:"5,keyasint,omitempty"`
	// Reason is the authorizer's word on a denial.
	Reason string `cbor:"6,keyasint,omitempty"`
	// Audiences are those of the token's that the apiserver answers to.
	Audiences []string `cbor:"7,keyasint,omitempty"`
	// Tracked says that the cloud sees what the token is bound to, so its grants end when it does.
	Tracked bool `cbor:"8,keyasint,omitempty"`
	// Followed says that the cloud does what Review.Follow asks.
	Followed bool `cbor:"9,keyasint,omitempty"`
	// Personal says that the answer holds for this pod, and not for others of its service account.
	Personal bool `cbor:"10,keyasint,omitempty"`
}

// Hold keeps a grant under watch. The cloud sends a Verdict with the Verbs when
// they differ from these, and refuses the stream when the grant ends.
type Hold struct {
	Grant []byte   `cbor:"1,keyasint"`
	Verbs []string `cbor:"2,keyasint"`
	// Scope, if set, is the part of the grant's scope that the Verbs are about.
	Scope *Scope `cbor:"3,keyasint,omitempty"`
}

// Request is an HTTP request for the apiserver.
type Request struct {
	Method string `cbor:"1,keyasint"`
	// URI is the escaped path and query.
	URI    string              `cbor:"2,keyasint"`
	Header map[string][]string `cbor:"3,keyasint,omitempty"`
	Body   []byte              `cbor:"4,keyasint,omitempty"`
	// Token is the caller's. With neither Token nor AsNode, the request is anonymous.
	Token  string `cbor:"5,keyasint,omitempty"`
	AsNode bool   `cbor:"6,keyasint,omitempty"`
	// Narrow asks for NarrowWindow in place of BodyWindow.
	Narrow bool `cbor:"7,keyasint,omitempty"`
	// Upgrade is the protocol that the caller asks to switch to. After status 101, Body frames carry the connection's bytes both ways.
	Upgrade string `cbor:"8,keyasint,omitempty"`
	// More says that the body comes in Body frames instead, as the cloud gives Credit. Length is its size, or 0 if that is not known.
	More   bool  `cbor:"9,keyasint,omitempty"`
	Length int64 `cbor:"10,keyasint,omitempty"`
	// Kubelet adds to AsNode that only root on the node can have asked. The cloud may then use a certificate of the node's.
	Kubelet bool `cbor:"11,keyasint,omitempty"`
}

// Response is the head of the apiserver's answer.
type Response struct {
	Status int                 `cbor:"1,keyasint"`
	Header map[string][]string `cbor:"2,keyasint,omitempty"`
	// Written says what a write may have changed.
	Written []Written `cbor:"3,keyasint,omitempty"`
}

// Written says that a view which overlaps Scope, in any version of the resource,
// reflects a write from Version on. The node's live views are told when they are that far.
// A Version of 0 means that the cloud could not find out.
type Written struct {
	Scope   Scope  `cbor:"1,keyasint"`
	Version uint64 `cbor:"2,keyasint"`
}

// Body is a piece of the apiserver's answer or, from the node, of what the caller sends. End closes that direction alone.
type Body struct {
	Data []byte `cbor:"1,keyasint,omitempty"`
	End  bool   `cbor:"2,keyasint,omitempty"`
	// Trailer comes with the End of an answer.
	Trailer map[string][]string `cbor:"3,keyasint,omitempty"`
}

// Credit says that there is room for this many more bytes of Body.
type Credit struct {
	Bytes uint32 `cbor:"1,keyasint"`
	// End is the cloud's word on an upgraded connection that it takes no more: it has passed on all, or the apiserver has gone.
	End bool `cbor:"2,keyasint,omitempty"`
}

// Discover asks for the discovery documents that the node lacks.
type Discover struct {
	// Have lists the hashes of the node's documents. Without it, the answer has only a Sum.
	Have *Hashes `cbor:"1,keyasint,omitempty"`
}

// Documents answers Discover. On NoticeStream it carries Sum alone.
type Documents struct {
	// Sum is the wrapping sum of the hashes of all documents.
	Sum  uint64     `cbor:"1,keyasint"`
	Put  []Document `cbor:"2,keyasint,omitempty"`
	Drop Hashes     `cbor:"3,keyasint,omitempty"`
}

// Document is the apiserver's answer at a discovery path.
type Document struct {
	Path        string `cbor:"1,keyasint"`
	ContentType string `cbor:"2,keyasint"`
	Body        []byte `cbor:"3,keyasint"`
}

// Certify asks for a serving certificate from the cluster's signer.
type Certify struct {
	// CSR is DER.
	CSR []byte `cbor:"1,keyasint"`
	// Current is the PEM of a certificate whose Signer the node does not know. If that is still good, it is the answer.
	Current []byte `cbor:"2,keyasint,omitempty"`
}

// Certificate answers Certify, when the signer has.
type Certificate struct {
	PEM []byte `cbor:"1,keyasint"`
	// Signer is the Sum of the Signer that the certificate is good for. It is 0 if pods would not trust it.
	Signer uint64 `cbor:"2,keyasint,omitempty"`
}

// Signer describes who signs serving certificates. It comes on NoticeStream, on each connection and after a change.
type Signer struct {
	// Sum changes when the certificates that nodes have must be replaced. It is 0 while the cloud does not know.
	Sum uint64 `cbor:"1,keyasint"`
	// OmitLoopback says that the cloud approves no loopback name or address.
	OmitLoopback bool `cbor:"2,keyasint,omitempty"`
}

// Trust asks for the cluster's CAs.
type Trust struct{}

// Roots answers Trust.
type Roots struct {
	PEM []byte `cbor:"1,keyasint"`
	// Signer is the Sum of the Signer that has these CAs. They have changed only if that has.
	Signer uint64 `cbor:"2,keyasint"`
}

// ClusterState comes on NoticeStream, on each connection and when Down changes.
type ClusterState struct {
	// Down says that the cloud cannot reach the apiserver.
	Down bool `cbor:"1,keyasint,omitempty"`
	// Time is the cloud's, in Unix milliseconds.
	Time int64 `cbor:"2,keyasint"`
}

// Renewal is the node's next certificate for the link, for the same key. It comes on NoticeStream.
type Renewal struct {
	// Certificate is DER.
	Certificate []byte `cbor:"1,keyasint"`
}

// Refusal ends a stream from the cloud's side.
type Refusal struct {
	Reason  Reason `cbor:"1,keyasint"`
	Message string `cbor:"2,keyasint,omitempty"`
	// Deleted adds to NotFound that there is no CRD of that name, so its objects are gone too.
	Deleted bool `cbor:"3,keyasint,omitempty"`
}

// Error returns the message.
func (r *Refusal) Error() string { return r.Message }

// Reason tells a node what to do about a Refusal. An unknown one counts as Unavailable.
type Reason string

const (
	// Unavailable means that the cloud or the apiserver cannot answer now. Try again later.
	Unavailable Reason = "unavailable"
	// Interrupted means that the stream has a gap. Subscribe again at once.
	Interrupted Reason = "interrupted"
	// NotFound means that the cluster has no such resource.
	NotFound Reason = "not-found"
	// CloudForbidden means that the cloud itself may not read the resource.
	CloudForbidden Reason = "cloud-forbidden"
	// GrantRefused means that the grant's user may not read the scope, or no longer.
	GrantRefused Reason = "grant-refused"
	// ForeignGrant means that this cloud did not give the grant to this node.
	ForeignGrant Reason = "foreign-grant"
	// Unsupported means that no view can be made of this. Forward the request.
	Unsupported Reason = "unsupported"
	// CallerGone means that a grant's pod, service account or token Secret was deleted, or a followed token revoked.
	CallerGone Reason = "caller-gone"
	// TooMany means that the node is over one of its limits.
	TooMany Reason = "too-many"
)

// Because returns the Refusal with this reason, as an error.
func (r Reason) Because(message string) error { return &Refusal{Reason: r, Message: message} }

// Is says whether err is a Refusal with this reason.
func (r Reason) Is(err error) bool {
	refusal, ok := errors.AsType[*Refusal](err)
	return ok && refusal.Reason == r
}

// EndsGrant says whether err is a Refusal after which a grant is of no use.
func EndsGrant(err error) bool {
	return GrantRefused.Is(err) || ForeignGrant.Is(err) || CallerGone.Is(err)
}

// Cancel closes a stream. The node sends it for every stream that it opened.
type Cancel struct{}
