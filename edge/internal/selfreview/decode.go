package selfreview

import (
	"cmp"
	"fmt"
	"mime"
	"net/http"
	"net/url"
	"strings"

	authorizationv1 "k8s.io/api/authorization/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	optionscheme "k8s.io/apimachinery/pkg/apis/meta/internalversion/scheme"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/util/validation/field"
	"k8s.io/client-go/kubernetes/scheme"
)

// maxWarnings bounds the unknown fields that are named.
const maxWarnings = 16

// decode returns an object of the request's kind, and the warnings about its fields.
func decode(request Request) (runtime.Object, []string, error) {
	serializer, err := serializerFor(request.ContentType)
	if err != nil {
		return nil, nil, err
	}
	options, err := optionsOf(request.Query)
	if err != nil {
		return nil, nil, err
	}
	decoder := serializer.StrictSerializer
	if options.FieldValidation == metav1.FieldValidationIgnore {
		decoder = serializer.Serializer
	}
	want := request.Kind.gvk
	object, got, err := decoder.Decode(request.Body, &want, nil)
	var warnings []string
	if strict, is := runtime.AsStrictDecodingError(err); is && object != nil && options.FieldValidation != metav1.FieldValidationStrict {
		for _, problem := range strict.Errors()[:min(len(strict.Errors()), maxWarnings)] {
			warnings = append(warnings, problem.Error())
		}
		err = nil
	}
	switch {
	case got == nil || got.Kind == "":
		return nil, nil, apierrors.NewBadRequest(fmt.Sprintf("the object provided is unrecognized (must be of type %s): %v", want.Kind, err))
	case err == nil && *got != want:
		err = fmt.Errorf("it is not of that kind in %s", want.GroupVersion())
	}
	if err != nil {
		return nil, nil, apierrors.NewBadRequest(fmt.Sprintf("%s in version %q cannot be handled as a %s: %v", got.Kind, got.Version, want.Kind, err))
	}
	return object, warnings, nil
}

func serializerFor(contentType string) (runtime.SerializerInfo, error) {
	mediaType, _, err := mime.ParseMediaType(cmp.Or(contentType, runtime.ContentTypeJSON))
	var accepted []string
	for _, info := range scheme.Codecs.SupportedMediaTypes() {
		if err == nil && info.MediaType == mediaType {
			return info, nil
		}
		accepted = append(accepted, info.MediaType)
	}
	return runtime.SerializerInfo{}, &apierrors.StatusError{ErrStatus: metav1.Status{
		Status: metav1.StatusFailure, Code: http.StatusUnsupportedMediaType, Reason: metav1.StatusReasonUnsupportedMediaType,
		Message: "the body of the request was in an unknown format - accepted media types include: " + strings.Join(accepted, ", "),
	}}
}

func optionsOf(query url.Values) (*metav1.CreateOptions, error) {
	options := &metav1.CreateOptions{}
	if err := optionscheme.ParameterCodec.DecodeParameters(query, metav1.SchemeGroupVersion, options); err != nil {
		return nil, apierrors.NewBadRequest(err.Error())
	}
	if errs := validation.ValidateCreateOptions(options); len(errs) > 0 {
		return nil, apierrors.NewInvalid(schema.GroupKind{Group: metav1.GroupName, Kind: "CreateOptions"}, "", errs)
	}
	return options, nil
}

// validate has the apiserver's checks, which no library exports.
func validate(review *authorizationv1.SelfSubjectAccessReview) error {
	var errs field.ErrorList
	spec, at := review.Spec, field.NewPath("spec")
	switch {
	case spec.ResourceAttributes != nil && spec.NonResourceAttributes != nil:
		errs = append(errs, field.Invalid(at.Child("nonResourceAttributes"), spec.NonResourceAttributes, "cannot be specified in combination with resourceAttributes"))
	case spec.ResourceAttributes == nil && spec.NonResourceAttributes == nil:
		errs = append(errs, field.Invalid(at.Child("resourceAttributes"), spec.NonResourceAttributes, "exactly one of nonResourceAttributes or resourceAttributes must be specified"))
	}
	if spec.ResourceAttributes != nil {
		errs = append(errs, validateFields(spec.ResourceAttributes.FieldSelector, at.Child("resourceAttributes", "fieldSelector"))...)
		errs = append(errs, validateLabels(spec.ResourceAttributes.LabelSelector, at.Child("resourceAttributes", "labelSelector"))...)
	}
	// The apiserver clears these before it looks.
	meta := review.ObjectMeta
	meta.Namespace, meta.UID, meta.ManagedFields = "", "", nil
	meta.SetSelfLink("")
	meta.CreationTimestamp, meta.DeletionTimestamp, meta.DeletionGracePeriodSeconds = metav1.Time{}, nil, nil
	if !equality.Semantic.DeepEqual(meta, metav1.ObjectMeta{}) {
		errs = append(errs, field.Invalid(field.NewPath("metadata"), meta, "must be empty"))
	}
	if len(errs) > 0 {
		return apierrors.NewInvalid(schema.GroupKind{Group: authorizationv1.GroupName}, "", errs)
	}
	return nil
}

func validateFields(selector *authorizationv1.FieldSelectorAttributes, at *field.Path) field.ErrorList {
	if selector == nil {
		return nil
	}
	errs := validateForm(selector.RawSelector, len(selector.Requirements), at)
	options := validation.FieldSelectorValidationOptions{AllowUnknownOperatorInRequirement: true}
	for i, requirement := range selector.Requirements {
		errs = append(errs, validation.ValidateFieldSelectorRequirement(requirement, options, at.Child("requirements").Index(i))...)
	}
	return errs
}

func validateLabels(selector *authorizationv1.LabelSelectorAttributes, at *field.Path) field.ErrorList {
	if selector == nil {
		return nil
	}
	errs := validateForm(selector.RawSelector, len(selector.Requirements), at)
	options := validation.LabelSelectorValidationOptions{AllowUnknownOperatorInRequirement: true}
	for i, requirement := range selector.Requirements {
		errs = append(errs, validation.ValidateLabelSelectorRequirement(requirement, options, at.Child("requirements").Index(i))...)
	}
	return errs
}

// validateForm wants a selector in exactly one of its two forms.
func validateForm(raw string, requirements int, at *field.Path) field.ErrorList {
	switch {
	case raw != "" && requirements > 0:
		return field.ErrorList{field.Invalid(at.Child("rawSelector"), raw, "may not specified at the same time as requirements")}
	case raw == "" && requirements == 0:
		return field.ErrorList{field.Required(at.Child("requirements"), fmt.Sprintf("when %s is specified, requirements or rawSelector is required", at))}
	}
	return nil
}
